"""A site whose SlurmUser is not root, as nearly all are. A sandbox's is, so the test changes it."""

import os
import pwd
import subprocess

import psutil
import pytest

from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(os.geteuid(), reason="only root has users")]
SLURM_USER, LEASE_USER, OWNER, STRANGER = (pwd.getpwuid(uid) for uid in (3, 65534, 1, 2))


@pytest.mark.core
def test_the_daemon_does_all_its_work_without_root(start_cluster):
    cluster = start_cluster(pool=True, daemon=False, settings={"lease_user": LEASE_USER.pw_name})
    layout = cluster.layout
    layout.slurm_conf.write_text(layout.slurm_conf.read_text().replace("SlurmUser=root", "SlurmUser=sys"))
    cluster.run("slurm-miso", "install")
    cluster.run("chown", "-R", "sys", layout.directory / "slurmctld", layout.logs)
    cluster.run("slurm-miso", "sandbox", "restart")
    assert "own files are up to date" in cluster.run("slurm-miso", "install").stdout

    with (layout.logs / "daemon.out").open("w") as log:
        daemon = psutil.Process(cluster.spawn("slurm-miso", "daemon", stdout=log, stderr=subprocess.STDOUT).pid)
    job = cluster.submit(f"slurm-miso run -- {stepper('a')}", "--job-name=secret", user=OWNER.pw_uid)
    cluster.await_profile("a", WHOLE.__eq__)
    (submitter,) = (it for it in daemon.children() if it.uids().real == LEASE_USER.pw_uid)
    assert set(daemon.uids()) == {SLURM_USER.pw_uid} and set(submitter.uids()) == {LEASE_USER.pw_uid}
    assert cluster.run("squeue", "-h", "-u", LEASE_USER.pw_name, "-o", "%T").stdout.split() == ["RUNNING"]
    cluster.shrink_and_grow("a")
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")

    wait_for(lambda: "secret" in cluster.run("slurm-miso", "history", user=OWNER.pw_uid).stdout)
    history = f"{layout.config().spool}/users/{OWNER.pw_uid}/history.json"
    assert "Permission denied" in cluster.run("cat", history, user=STRANGER.pw_uid, check=False).stderr
    assert "denied" not in cluster.daemon_log()
    daemon.terminate()
    wait_for(lambda: not submitter.is_running() or submitter.status() == psutil.STATUS_ZOMBIE)
