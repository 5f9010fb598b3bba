"""What the tests of routing on real Slurm share."""

import re
import shutil
from pathlib import Path

import pytest

from slurm_miso.install.gpus.inventory import slurmd_release
from slurm_miso.install.removal.daemon_process import running_daemons
from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.model.one_gpu_job import OLDEST_SLURM
from tests.helpers import OVER, ROOT, wait_for

IS_RECENT = bool(shutil.which("slurmd")) and slurmd_release() >= OLDEST_SLURM
needs_recent_slurm = pytest.mark.skipif(not IS_RECENT, reason="needs Slurm 23.02 or later: run `make test-routing`")
TASK = ROOT / "tests/programs/sweep_task.py"
_FIELDS = r"TresPer\w+|(?:Req|Exc)NodeList|TimeLimit|Nice|Licenses|(?:Admin)?Comment|ReqTRES"
_REQUEST = rf"(?:{_FIELDS})=(?!\(null\))\S.*?(?=\n| \w+=)"


def states(cluster):
    """Of every job but the leases, by id."""
    listing = cluster.run("squeue", "-hr", "-t", "all", "-O", "JobArrayID:|,State:|,Name:").stdout
    rows = (line.split("|") for line in listing.splitlines())
    return {job: state for job, state, name in rows if name != LEASE_NAME}


def await_ends(cluster, jobs=None):
    wait_for(lambda: {state for job, state in states(cluster).items() if not jobs or job in jobs} <= OVER, every_s=0.5)


def leases(cluster):
    return cluster.run("squeue", "-h", "-t", "all", "-n", LEASE_NAME, "-o", "%T").stdout.split()


def request_of(cluster, job):
    return re.findall(_REQUEST, cluster.run("scontrol", "show", "job", job).stdout)


def explained(cluster, job, **options):
    return cluster.run("slurm-miso", "explain", job, **options).stdout


def kill_daemon(cluster):
    for daemon in running_daemons(Path(cluster.layout.config().state_dir)):
        daemon.kill()
