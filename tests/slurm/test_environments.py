"""The ways in which people and portals really submit jobs."""

import shlex
import sys

import pytest

from tests.helpers import STEPPER, WHOLE, assert_each_step_ran_once, stepper, text_of, wait_for

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("export", ["NONE", "NIL", "HOME,LANG=C"])
def test_a_job_is_resized_whatever_it_exports(cluster, export):
    program = shlex.join([sys.executable, "-S", str(STEPPER), "a"])  # it finds `job` only through PYTHONPATH
    script = f"{cluster.layout.directory}/bin/slurm-miso run -- srun {program}"
    job = cluster.submit(f"export SLURM_MISO_RUN_ID=mine\n{script}", f"--export={export}")
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.occupy("neighbour")
    cluster.await_profile("a", WHOLE.__ne__)
    cluster.release("a", "neighbour")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")
    assert (cluster.directory / "checkpoints/mine/done").exists()


def test_a_portals_job_with_a_module_and_a_sub_script(cluster):
    (project := cluster.directory / "my project").mkdir()
    program = f"env -u PYTHONHOME {stepper('a')}"
    (project / "inner.sh").write_text(f"export PYTHONHOME=/nowhere\nslurm-miso run -- {program}\necho in >> after")
    job = cluster.submit("bash inner.sh; echo out >> after", f"--chdir={project}", gres="mig:1")
    wait_for(lambda: cluster.job(job).get("batches"))
    cluster.run("slurm-miso", "resize", job, "2g")
    wait_for(lambda: "2g." in text_of(project / "a.steps"))
    (project / "a.stop").touch()
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(project, "a")
    assert text_of(project / "after") == "in\nout\n"
    assert list(project.glob("checkpoints/*/done")) and not (cluster.directory / "checkpoints").exists()


def test_p13_a_run_that_is_stopped_fails_the_job_and_explain_says_why(cluster):
    loss = '[ -z "$SLURM_RESTART_COUNT" ] || rm checkpoints/*/done'
    job = cluster.submit(f"{loss}\nslurm-miso run --rerunnable -- {stepper('a')}\ntouch published")
    cluster.await_profile("a", bool)
    cluster.run("slurm-miso", "resize", job, "3g")
    assert cluster.ended(job) == "FAILED" and not (cluster.directory / "published").exists()
    assert "the checkpoint that it saved is gone" in cluster.run("slurm-miso", "explain", job).stdout
    assert_each_step_ran_once(cluster.directory, "a")


def test_p13_a_wrapper_that_the_script_does_not_call_itself_is_pinned(cluster):
    (cluster.directory / "Makefile").write_text(f"model:\n\tslurm-miso run -- {stepper('a')}\n")
    job = cluster.submit("make", gres="mig:1")
    wait_for(lambda: "does not start this `slurm-miso run`" in cluster.job(job)["reason"])
    assert cluster.run("slurm-miso", "resize", job, "2g", check=False).returncode == 1
    cluster.release("a")
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")


def test_p13_a_sourced_file_that_is_edited_during_an_earlier_stage_pins_the_next(cluster):
    (cluster.directory / "settings.sh").write_text("LR=0.1")
    stages = (f"slurm-miso run --stage {name} -- {stepper(name)}" for name in "ab")
    job = cluster.submit("\n".join([". ./settings.sh", *stages]), gres="mig:1")
    cluster.await_profile("a", bool)
    (cluster.directory / "settings.sh").write_text("LR=0.5")
    cluster.release("a")
    wait_for(lambda: "settings.sh changed after the script read it" in cluster.job(job)["reason"])
