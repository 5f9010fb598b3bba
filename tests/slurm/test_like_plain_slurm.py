"""Logs, time limits and the site's Prolog change only where slurm-miso has acted, on real Slurm."""

import os

import pytest

from tests.helpers import assert_each_step_ran_once, stepper, text_of, wait_for

pytestmark = pytest.mark.slurm
OLDER = "an older job's line\n"
RUN = "slurm-miso run --rerunnable --"
OTHER_USER = None if os.geteuid() else 65534


def with_older_output(cluster, *names):
    for name in names:
        (cluster.directory / name).write_text(OLDER)
        if OTHER_USER:
            os.chown(cluster.directory / name, OTHER_USER, -1)
    return [cluster.directory / name for name in names]


def resize(cluster, job, name, size):
    cluster.run("slurm-miso", "resize", job, size)
    cluster.await_profile(name, lambda profile: profile.startswith(size))


def test_a_first_run_truncates_its_logs_unless_its_owner_chose_to_append(cluster):
    out, err, kept, task = with_older_output(cluster, "out", "err", "kept", "task-2")
    array = cluster.submit("echo new", "-o", "task-%a", "-e", os.devnull, "--array=2", gres="mig:1", user=OTHER_USER)
    jobs = (
        cluster.submit("echo new; echo bad >&2; srun true", "-o", out, "-e", err, gres="mig:1", user=OTHER_USER),
        cluster.submit("echo new", "-o", kept, "--open-mode=append", gres="mig:1", user=OTHER_USER),
        f"{array}_2",
    )
    assert {cluster.ended(job) for job in jobs} == {"COMPLETED"}
    assert list(map(text_of, (out, err, kept, task))) == ["new\n", "bad\n", f"{OLDER}new\n", "new\n"]


def test_a_site_that_appends_keeps_every_log(start_cluster):
    cluster = start_cluster(slurm_lines=["JobFileAppend=1"])
    (out,) = with_older_output(cluster, "out")
    assert cluster.ended(cluster.submit("echo new", "-o", out, user=OTHER_USER)) == "COMPLETED"
    assert text_of(out) == f"{OLDER}new\n"


def test_a_requeue_by_someone_else_truncates_the_log_and_leaves_the_limit_whole(cluster):
    script = "echo run ${SLURM_RESTART_COUNT:-0}; sleep 600"
    jobs = [cluster.submit(it, "--time=2", gres="mig:3") for it in (script, f"{RUN} sh -c '{script}'")]
    for job in jobs:
        wait_for(lambda job=job: "run 0" in cluster.log(job))
        cluster.run("scontrol", "requeue", job)
    for job in jobs:
        wait_for(lambda job=job: "run 1" in cluster.log(job))
        assert "run 0" not in cluster.log(job) and cluster.field(job, "TimeLimit") == "2:00"


def test_a_job_that_resumes_keeps_its_own_log_and_that_of_its_step(cluster):
    out, step, later = with_older_output(cluster, "out", "step", "later")
    script = f"echo begins\nsrun -o step {RUN} {stepper('a')}\nsrun -o later echo new"
    job = cluster.submit(script, "-o", out, gres="mig:1", user=OTHER_USER)
    cluster.await_profile("a", bool)
    resize(cluster, job, "a", "2g")
    cluster.run("scontrol", "requeue", job)  # it resumes from the resize's checkpoint
    wait_for(lambda: text_of(step).count("a from step") == 3)
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert OLDER not in text_of(out) + text_of(step)
    assert (text_of(out).count("begins"), text_of(later)) == (3, "new\n")


@pytest.mark.parametrize("flags", [[], ["PrologFlags=Alloc"]], ids=str)
def test_the_sites_prolog_runs_before_every_start(start_cluster, open_directory, flags):
    scratch = f"{open_directory}/scratch.$SLURM_JOB_ID"
    for name, command in (("prolog", "mkdir"), ("epilog", "rm -rf")):
        (open_directory / name).write_text(f"#!/bin/sh\n/bin/{command} {scratch}\n")  # a second Prolog would fail
        (open_directory / name).chmod(0o755)
    cluster = start_cluster(slurm_lines=[f"Prolog={open_directory}/prolog", f"Epilog={open_directory}/epilog", *flags])
    with cluster.layout.slurm_conf.open("a") as conf:  # so that slurmd forgets a job soon, if every quick try fails
        conf.write(f"AuthInfo=socket={cluster.layout.munge_socket},cred_expire=30\n")
    cluster.run("slurm-miso", "sandbox", "restart")
    job = cluster.submit(f"[ -d {scratch} ]; echo $? >> starts\nsrun {RUN} {stepper('a')}", gres="mig:1")
    # slurmd skips the Prolog if it has launched anything else within two seconds.
    busy = cluster.submit("until [ -e busy.stop ]; do srun true; done", gres=None)
    cluster.await_profile("a", bool)

    def was_withdrawn():
        return "skipped the site's Prolog" in cluster.run("slurm-miso", "explain", job).stdout

    for size in ("1g", "2g", "3g"):
        cluster.run("slurm-miso", "resize", job, size)
        wait_for(lambda size=size: cluster.profile("a").startswith(size) or was_withdrawn())
        if was_withdrawn():
            break
    cluster.release("busy")
    cluster.await_profile("a", lambda profile: profile.startswith(size))
    cluster.release("a")
    assert (cluster.ended(job), cluster.ended(busy)) == ("COMPLETED", "COMPLETED")
    assert set(text_of(open_directory / "starts").split()) == {"0"}
    assert cluster.log(job).count("a from step") == len(text_of(open_directory / "starts").split())
    assert_each_step_ran_once(open_directory, "a")
    cluster.assert_clean()
