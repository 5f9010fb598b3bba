"""A site's own slurm.conf comes back, and Slurm loses a launch as it restarts."""

import os
import re
import signal
import time

import pytest

from tests.faults.chaos import HandCranked, spool_of
from tests.helpers import OVER, assert_each_step_ran_once, wait_for
from tests.pool_helpers import make_progress

pytestmark = [pytest.mark.slurm, pytest.mark.faults]


def without_our_lines(text):
    return re.sub(r"(?m)^.* # added by slurm-miso\n", "", text).replace("#replaced by slurm-miso: ", "")


@pytest.mark.parametrize("reread", ["scontrol reconfigure", "slurm-miso sandbox restart"])
def test_an_overwritten_slurm_conf_loses_no_job_and_needs_no_release(start_cluster, reread):
    cluster = start_cluster(pool=True, gpus=2, daemon=False)
    daemon, conf = HandCranked(cluster), cluster.layout.slurm_conf
    jobs = [cluster.occupy("cpu", gres=""), cluster.occupy("gpu", gres="gpu:1"), cluster.train("a", gres="mig:7")]
    daemon.until(lambda: cluster.profile("a"))
    waiting = [cluster.submit("echo $SLURM_MISO_PROFILE", it, gres="mig:7") for it in ("--no-requeue", "--requeue")]
    held = cluster.submit("true", "--hold")

    conf.write_text(without_our_lines(conf.read_text()))
    daemon.until(lambda: all(cluster.field(job, "Reason") == "JobHeldAdmin" for job in waiting))
    cluster.run(*reread.split())
    daemon.until(lambda: any("Slurm runs without" in text for text in cluster.status()["warnings"]))
    jobs.append(cluster.submit("true", gres=""))
    assert cluster.ended(jobs[-1]) == "COMPLETED" and "slurm.conf has lost" in cluster.job(waiting[0])["reason"]
    assert cluster.job(waiting[0])["state"] == "GATED"
    make_progress(cluster, "a")

    cluster.run("slurm-miso", "install", "--edit-slurm")
    cluster.run("slurm-miso", "sandbox", "restart")
    cluster.run("slurm-miso", "install", "--edit-slurm")
    cluster.release("cpu", "gpu", "a")
    daemon.until(lambda: {cluster.field(job, "State") for job in jobs + waiting} <= OVER)
    assert {(cluster.ended(job), cluster.field(job, "RestartCnt")) for job in jobs + waiting} == {("COMPLETED", "0")}
    assert [cluster.log(job) for job in waiting] == ["7g.40gb\n"] * 2
    assert cluster.field(held, "PriorityLong") == "0"
    assert_each_step_ran_once(cluster.directory, "a")


def test_a_job_whose_launch_a_restart_has_lost_is_requeued_and_its_neighbour_is_not(start_cluster):
    # The node looks at the steps of the whole machine, so these ids must be no other sandbox's.
    lines = f"FirstJobId={100_000 + 10 * os.getpid()}", "BatchStartTimeout=600"
    cluster = start_cluster(daemon=False, slurm_lines=lines, settings={"start_timeout_s": 3})
    daemon, healthy = HandCranked(cluster), cluster.occupy("healthy")
    daemon.until(lambda: cluster.has_begun("healthy"))
    directory = cluster.layout.directory
    slurmctld, slurmd = (int((directory / name).read_text()) for name in ("slurmctld.pid", "slurmd-n1.pid"))
    os.kill(slurmd, signal.SIGSTOP)
    lost = cluster.occupy("lost")
    try:
        daemon.until(lambda: cluster.field(lost, "State") == "RUNNING")
        started_s = time.time()
        cluster.submit("true", "--hold", gres="")  # so that Slurm saves its state
        wait_for(lambda: any(it.stat().st_mtime > started_s for it in directory.glob("slurmctld/job_state")))
    finally:
        cluster.layout.restart_request.touch()
        os.kill(slurmctld, signal.SIGKILL)
        os.kill(slurmd, signal.SIGKILL)
    wait_for(lambda: not cluster.layout.restart_request.exists())
    assert cluster.field(lost, "State") == "RUNNING" and not cluster.has_begun("lost")

    def reported():
        cluster.run("slurm-miso", "node", "sync")
        return spool_of(cluster).read_node("n1").lost

    assert wait_for(reported, every_s=1) == ((lost, 0),)
    daemon.until(lambda: cluster.has_begun("lost"))
    assert [cluster.field(job, "RestartCnt") for job in (healthy, lost)] == ["0", "1"]
    assert "has no process of it" in cluster.run("slurm-miso", "explain", lost).stdout
