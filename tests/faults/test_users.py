"""P8, with real Unix users: one misbehaves in its own job, and another's resizes go on."""

import os

import pytest

from tests.faults.chaos import spool_of
from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.faults, pytest.mark.skipif(os.geteuid(), reason="only root has users")]
ROGUE, VICTIM = 1, 2
LIE = (
    '{"version":1,"message":{"run":0,"sequence":1,"can_save":true,"batches":999999999,"total":1000000000,'
    '"rate":1e9,"rate_s":1e9,"startup_s":1e9,"save_s":1e9,"peak_mib":1000000000000000,"move":1000000000000000}}'
)
MISCHIEF = {
    "a huge report": "truncate -s 10G report.json",
    "a malformed one": "head -c 3000 /dev/urandom >report.json",
    "a deeply nested one": "printf '[%.0s' $(seq 4000) >report.json",
    "a stale one": """echo '{"version":1,"message":{"run":7,"sequence":1,"phase":"parked"}}' >report.json""",
    "a lying one": f"echo '{LIE}' >report.json",
    "a link": "ln -s $PRIZE report.json",
    "a FIFO": "mkfifo report.json",
    "a lock": "exec 9>report.lock; flock 9",
    "a closed and deep directory": "mkdir -p $(printf 'd/%.0s' $(seq 1500)); chmod 0 .",
    "another's name": f"SLURM_MISO_JOB=$OTHER slurm-miso run -- true; ! echo x >../{VICTIM}.$OTHER/report.json",
}


@pytest.mark.parametrize("kinds", [list(MISCHIEF)[:5], list(MISCHIEF)[5:]], ids=["reports", "files"])
def test_p8_mischief_hurts_nobody_else(start_cluster, kinds):
    cluster = start_cluster(gpus=2)
    prize = cluster.directory / "prize"
    prize.write_text("untouched")
    cluster.run("slurm-miso", "drain", "n1:1")
    victim = cluster.submit(f"slurm-miso run -- {stepper('a')}", gres="mig:3", user=VICTIM)
    cluster.await_profile("a", WHOLE.__eq__)
    cluster.run("slurm-miso", "pin", victim)
    cluster.run("slurm-miso", "undrain", "n1:1")
    rogues = []
    for number, kind in enumerate(kinds):
        script = f"PRIZE={prize} OTHER={victim}; set -e; cd $SLURM_MISO_SPOOL/jobs/{ROGUE}.$SLURM_MISO_JOB"
        script += f"; {MISCHIEF[kind]}; cd {cluster.directory}; touch {number}.began"
        rogues.append(cluster.submit(f"{script}; until [ -e all.stop ]; do sleep 0.2; done", gres="mig:1", user=ROGUE))
    wait_for(lambda: all(map(cluster.has_begun, range(len(kinds)))))
    for size in ("3g.20gb", WHOLE):
        cluster.run("slurm-miso", "resize", victim, size)
        cluster.await_profile("a", size.__eq__)
    assert {cluster.job(job)["restarts"] for job in rogues} == {0}
    cluster.release("a", "all")
    assert {cluster.ended(job) for job in (victim, *rogues)} == {"COMPLETED"}
    assert_each_step_ran_once(cluster.directory, "a")
    cluster.assert_clean()
    cluster.run("slurm-miso", "reload")  # which sweeps at once
    wait_for(lambda: not (spool_of(cluster).root / f"jobs/{VICTIM}.{victim}").exists())
    assert prize.read_text() == "untouched" and "tick failed" not in cluster.daemon_log()


def test_p8_our_variables_in_a_plain_job_give_it_no_slice(cluster):
    forged = "SLURM_MISO_JOB=1,SLURM_MISO_PROFILE=7g.40gb,SLURM_MISO_RUN=0"
    ticket = "miso[v=1,ask=7,since=1,run=0,node=n1,gpu=0,profile=7g.40gb,start=0]"
    options = f"--export=ALL,{forged}", f"--comment={ticket}", f"--job-name={ticket}"
    job = cluster.submit("echo [$SLURM_MISO_PROFILE]; slurm-miso status --json", *options, gres=None, user=ROGUE)
    assert cluster.ended(job) == "COMPLETED"
    assert cluster.log(job).startswith("[]") and '"slices": []' in cluster.log(job)
