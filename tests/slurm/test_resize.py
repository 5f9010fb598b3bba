"""The main job, on real Slurm."""

import re

import pytest

from tests.helpers import WHOLE, WRAPPERS, assert_each_step_ran_once, stepper, steps_of, text_of, wait_for

pytestmark = pytest.mark.slurm


@pytest.mark.parametrize("policy", [pytest.param("adaptive", marks=pytest.mark.core), "miso"])
def test_a_twice_resized_job_loses_nothing(start_cluster, policy):
    cluster = start_cluster(settings={"policy": policy})
    here = cluster.directory
    job = cluster.submit(f"slurm-miso run -- {stepper('a')}\necho line >> after", "--gres=mig")
    dependant = cluster.submit("cat after a.stop > seen", f"--dependency=afterok:{job}", gres=None)
    cluster.shrink_and_grow("a")
    assert not (here / "after").exists()
    assert cluster.field(dependant, "Reason") == "Dependency"
    assert cluster.job(job).items() >= {"state": "RUNNING", "profile": WHOLE, "restarts": 2}.items()
    assert [(it["profile"], it["start"], it["job_id"]) for it in cluster.status()["gpus"][0]["slices"]] == [
        (WHOLE, 0, job)
    ]
    assert re.search(rf"\[ +{job} {WHOLE} +\]", cluster.run("slurm-miso", "status").stdout)

    cluster.release("a")
    assert (cluster.ended(job), cluster.ended(dependant)) == ("COMPLETED", "COMPLETED")
    assert_each_step_ran_once(here, "a")
    assert text_of(here / "after") == text_of(here / "seen") == "line\n"
    log = cluster.log(job)
    assert (log.count("a from step"), log.count("slurm-miso: saved at batch"), log.count("a finished")) == (3, 2, 1)
    assert re.search(rf"receipt: .* on {WHOLE}.*; .* on [34]g.20gb.*; .* on {WHOLE}", log)
    story = cluster.run("slurm-miso", "explain", job).stdout
    assert (story.count("Asked to save"), story.count("Resumed on")) == (2, 2)
    cluster.assert_clean()


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("srun slurm-miso run -- {}", id="srun outside"),
        pytest.param("slurm-miso run -- srun {}", id="srun inside"),
        pytest.param('slurm-miso run -- bash -c "{}; echo inner >> after"', id="a shell inside"),
        pytest.param("trap 'echo term' TERM; slurm-miso run --rerunnable -- {}", id="a script that survives TERM"),
    ],
)
def test_launchers_never_take_a_save_for_the_end(cluster, line):
    job = cluster.submit(f"{line.format(stepper('a'))}\necho outer >> after")
    cluster.shrink_and_grow("a")
    assert not (cluster.directory / "after").exists()
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")
    assert text_of(cluster.directory / "after") == "inner\n" * ("inner" in line) + "outer\n"


@pytest.mark.parametrize(
    "line",
    [
        pytest.param("bash inner.sh", id="a sub-script"),
        pytest.param("srun bash inner.sh", id="a sub-script in a step"),
        pytest.param("srun --unbuffered {}", id="a step whose output is a terminal"),
        pytest.param("({}; echo inner >> after)", id="a subshell"),
    ],
)
def test_no_script_goes_on_when_slurm_signals_it_for_a_requeue(cluster, line):
    """Slurm may signal a child before its parent."""
    here, wrapper = cluster.directory, f"slurm-miso run -- {stepper('a')}"
    (here / "inner.sh").write_text(f"{wrapper}\necho inner >> after")
    job = cluster.submit(f"{line.format(wrapper)}\necho outer >> after", gres="mig:1")
    cluster.await_profile("a", bool)
    cluster.run("slurm-miso", "resize", job, "1g")
    cluster.await_profile("a", lambda profile: profile.startswith("1g"))
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(here, "a")
    assert text_of(here / "after") == "inner\n" * ("inner" in line) + "outer\n"


def test_jobs_that_did_not_opt_in_are_never_disturbed(start_cluster):
    cluster = start_cluster(gpus=3, settings={"pinned_may_grow": True})
    pinned = {
        "bare": cluster.submit(stepper("bare"), gres="mig:7"),
        "kept": cluster.train("kept", "--no-requeue", gres="mig:7"),
        "truncating": cluster.train("truncating", "--open-mode=truncate", gres="mig:7"),
    }
    for name in pinned:
        cluster.await_profile(name, bool)
    urgent = cluster.train("urgent", gres="mig:1", stepping=["--steps", 5])
    wait_for(lambda: "cannot be moved" in cluster.field(urgent, "admin_comment"))
    reasons = [cluster.job(job)["reason"] for job in pinned.values()]
    assert all(map(str.__contains__, reasons, ["does not run under", "--no-requeue", "truncate the job's log"]))
    cluster.release(*pinned)
    for name, job in pinned.items():
        assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")
        assert_each_step_ran_once(cluster.directory, name)
    assert cluster.ended(urgent) == "COMPLETED"
    assert ": save:" not in cluster.daemon_log()


def test_f7_the_task_that_has_the_arrays_own_id_is_resized_alone(start_cluster):
    cluster = start_cluster(gpus=2)
    script = f"[ $SLURM_JOB_ID = $SLURM_ARRAY_JOB_ID ] && exec slurm-miso run -- {stepper('last')}\n{stepper('first')}"
    array = cluster.submit(script, "--array=1-2")
    cluster.await_profile("first", bool)
    cluster.await_profile("last", WHOLE.__eq__)
    cluster.occupy("neighbour")
    cluster.await_profile("last", WHOLE.__ne__)
    cluster.release("first", "last", "neighbour")
    assert [cluster.ended(f"{array}_{task}") for task in (1, 2)] == ["COMPLETED"] * 2
    assert cluster.field(f"{array}_1", "RestartCnt") == "0"
    assert_each_step_ran_once(cluster.directory, "first")
    assert_each_step_ran_once(cluster.directory, "last")


def test_a_task_of_a_thousand_is_resized_while_its_siblings_are_gated(cluster):
    array = cluster.submit(f"slurm-miso run -- {stepper('a')}", "--array=1-1000%1", "--nice=5")
    cluster.shrink_and_grow("a")
    assert_each_step_ran_once(cluster.directory, "a")
    assert cluster.run("squeue", "-hr", "-t", "running", "-j", array, "-o", "%i").stdout.split() == [f"{array}_1"]
    wait_for(lambda: cluster.field(f"{array}_1", "Nice") == "5")
    assert "at most 1 at a time" in cluster.job(f"{array}_700")["reason"]


def test_f9_a_job_that_does_not_answer_keeps_its_slice(start_cluster):
    cluster = start_cluster(settings={"save_timeout_s": 2, "retry_s": 600})
    job = cluster.train("a")
    wait_for(lambda: len(steps_of(cluster.directory, "a")) > 2)
    (cluster.directory / "a.evaluate").touch()
    wait_for((cluster.directory / "a.evaluating").exists)
    other = cluster.occupy("other")
    wait_for(lambda: "did not save within" in cluster.daemon_log() and cluster.job(job)["state"] == "RUNNING")
    (cluster.directory / "a.evaluate").unlink()
    before = len(steps_of(cluster.directory, "a"))
    wait_for(lambda: len(steps_of(cluster.directory, "a")) > before + 5)
    cluster.release("a", "other")
    assert (cluster.ended(job), cluster.ended(other)) == ("COMPLETED", "COMPLETED")
    assert (cluster.field(job, "RestartCnt"), cluster.log(job).count("a from step")) == ("0", 1)
    assert_each_step_ran_once(cluster.directory, "a")


def test_out_of_memory_restarts_one_size_up_and_fails_plainly_at_the_largest(start_cluster):
    cluster = start_cluster()
    cluster.occupy("neighbour", gres="mig:2")
    cluster.occupy("second", gres="mig:3")
    wait_for(lambda: cluster.has_begun("neighbour") and cluster.has_begun("second"))
    grows = cluster.train("a", gres="mig:5gb", stepping=["--needs-mib", 15000, "--steps", 5])
    wait_for(lambda: "will restart on a larger slice" in cluster.log(grows))
    cluster.release("second")
    assert (cluster.ended(grows), cluster.field(grows, "RestartCnt")) == ("COMPLETED", "1")
    assert cluster.profile("a") in ("3g.20gb", "4g.20gb")

    cluster.release("neighbour")
    hopeless = cluster.train("b", gres="mig:7", stepping=["--needs-mib", 99000])
    crashes = cluster.submit("slurm-miso run -- python -c 'import os; int(os.environ[\"CUDA_VISIBLE_DEVICES\"])'")
    for job in (hopeless, crashes):
        assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("FAILED", "0")
        assert cluster.field(job, "exit_code") in ("256", "1:0")  # status 1, as Slurm 22.05 and 26.05 print it
    assert "no slice has more" in cluster.log(hopeless) and "mig:1" not in cluster.log(hopeless)
    assert "GPU memory on" not in cluster.log(crashes)  # F5


def test_finished_parts_of_a_script_are_not_repeated(cluster):
    script = f"""set -e
        slurm-miso once -- sh -c 'echo x >> prepared'
        slurm-miso once -- seq 2 > listed
        made=$(slurm-miso once -- mktemp -p .)
        slurm-miso run --stage one -- {stepper("one", "--steps", 3)} > one.log
        slurm-miso run --stage two -- {stepper("two")} > two.log 2>&1
        rm "$made"
        slurm-miso once -- sh -c 'echo x >> prepared'"""
    job = cluster.submit(script)
    cluster.shrink_and_grow("two")
    cluster.release("two")
    assert cluster.ended(job) == "COMPLETED"
    assert text_of(cluster.directory / "prepared") == "x\nx\n"
    assert len(steps_of(cluster.directory, "one")) == 3
    assert text_of(cluster.directory / "listed") + text_of(cluster.directory / "one.log") == "1\n2\none from step 0\n"
    assert text_of(cluster.directory / "two.log").count("two from step") == 3
    assert not list(cluster.directory.glob("tmp.*"))
    assert_each_step_ran_once(cluster.directory, "two")


def test_a_second_unnamed_run_is_pinned_and_has_its_own_checkpoints(cluster):
    job = cluster.submit(f"slurm-miso run -- {stepper('one')}\nslurm-miso run -- {stepper('two')}")
    cluster.shrink_and_grow("one")
    cluster.release("one")
    wait_for(lambda: "--stage" in cluster.job(job)["reason"] and cluster.profile("two"))
    other = cluster.occupy("other")
    wait_for(lambda: "cannot be moved" in cluster.field(other, "admin_comment"))
    cluster.release("two", "other")
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "2")
    assert_each_step_ran_once(cluster.directory, "one")
    assert_each_step_ran_once(cluster.directory, "two")


def test_a_program_that_knows_nothing_of_us_is_resized_by_its_signal(start_cluster):
    cluster = start_cluster(settings={"policy": "miso"})  # adaptive would let so short a job finish
    (cluster.directory / "count.sh").symlink_to(WRAPPERS / "count.sh")
    job = cluster.run("sbatch", "--parsable", WRAPPERS / "unmodified.sbatch", 250).stdout.strip()
    wait_for(lambda: cluster.job(job)["batches"])
    assert cluster.job(job)["total"] == 250
    cluster.occupy("neighbour")
    assert cluster.ended(job) == "COMPLETED"
    assert cluster.field(job, "RestartCnt") != "0"
    assert list(map(int, re.findall(r"step (\d+) of", cluster.log(job)))) == list(range(1, 251))


def test_p6_the_time_limit_follows_the_size(start_cluster):
    cluster = start_cluster()
    job = cluster.train("a", "--time=100")
    cluster.await_profile("a", WHOLE.__eq__)
    assert cluster.field(job, "TimeLimit") == "1:40:00"
    cluster.occupy("neighbour", gres="mig:4")
    assert cluster.await_profile("a", WHOLE.__ne__) == "3g.20gb"
    assert "4:49:00" <= cluster.field(job, "TimeLimit") <= "4:53:00"  # 100 minutes x 7/3 x 1.25, less what is used
    cluster.release("neighbour")
    cluster.await_profile("a", WHOLE.__eq__)
    assert "1:39:00" <= cluster.field(job, "TimeLimit") <= "1:41:00"


def test_usr1_from_outside_moves_a_job_that_has_time_and_ends_one_that_has_not(start_cluster):
    cluster = start_cluster(gpus=2)
    roomy = cluster.submit(f"srun slurm-miso run -- {stepper('roomy')}", "--time=60")
    tight = cluster.submit(f"srun slurm-miso run -- {stepper('tight')}", "--time=2")
    for name, job in (("roomy", roomy), ("tight", tight)):
        wait_for(lambda name=name: len(steps_of(cluster.directory, name)) > 2)
        cluster.run("scancel", "--signal=USR1", job)
    assert (cluster.ended(tight), cluster.field(tight, "exit_code")) == ("FAILED", str(75 << 8))
    (checkpoint,) = cluster.directory.glob(f"checkpoints/{tight}-*/done")
    assert int(checkpoint.read_text()) == len(steps_of(cluster.directory, "tight"))
    advice = re.search("export SLURM_MISO_RUN_ID=.*", cluster.log(tight))[0]
    cluster.release("tight")
    assert cluster.ended(cluster.submit(f"{advice}\nslurm-miso run -- {stepper('tight')}")) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "tight")
    wait_for(lambda: cluster.log(roomy).count("roomy from step") >= 2)
    cluster.release("roomy")
    assert cluster.ended(roomy) == "COMPLETED" and "requeued with its remaining time" in cluster.log(roomy)
    assert_each_step_ran_once(cluster.directory, "roomy")


def test_a_move_survives_a_daemon_that_lives_for_one_tick_at_a_time(start_cluster):
    cluster = start_cluster(daemon=False)

    def tick_until(condition):
        wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and condition())

    job = cluster.train("a")
    dry = cluster.run("slurm-miso", "daemon", "--once", "--dry-run").stderr
    assert f"would: job {job}: admit to {WHOLE}" in dry
    assert cluster.job(job)["state"] == "GATED"
    assert not (cluster.layout.directory / "state/ledger.sqlite").exists()

    tick_until(lambda: cluster.profile("a"))
    cluster.occupy("neighbour")
    tick_until(lambda: cluster.profile("a") != WHOLE and cluster.has_begun("neighbour"))
    cluster.release("a", "neighbour")
    assert cluster.ended(job) == "COMPLETED"  # P5: with no daemon
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.assert_clean()


def test_p5_a_saved_job_resumes_in_place_when_the_daemon_is_gone(start_cluster):
    cluster = start_cluster(daemon=False, settings={"save_timeout_s": 1})
    job = cluster.train("a")
    wait_for(lambda: cluster.run("slurm-miso", "daemon", "--once") and cluster.profile("a"))
    other = cluster.occupy("other")
    wait_for(lambda: ": save:" in cluster.run("slurm-miso", "daemon", "--once").stderr)
    wait_for(lambda: cluster.log(job).count("a from step") == 2)
    cluster.release("a")
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")
    assert_each_step_ran_once(cluster.directory, "a")
    assert cluster.field(other, "State") == "PENDING"


def test_a_pinned_job_starts_on_more_unless_it_names_its_size(start_cluster):
    cluster = start_cluster(settings={"pinned_may_grow": True})
    for request, profile in (("mig:1", "4g.20gb"), ("mig:1g.5gb", "1g.5gb")):
        assert cluster.run("srun", f"--gres={request}", "printenv", "SLURM_MISO_PROFILE").stdout.strip() == profile


@pytest.mark.accounting
def test_a_resized_task_lets_its_arrays_dependant_run_where_slices_are_billed(start_cluster):
    cluster = start_cluster(accounting=True)
    array = cluster.train("a", "--array=1")
    after = cluster.submit("true", f"--dependency=afterok:{array}", "--kill-on-invalid-dep=yes", gres=None)
    cluster.shrink_and_grow("a")
    cluster.release("a")
    assert [cluster.ended(f"{array}_1"), cluster.ended(after)] == ["COMPLETED"] * 2
