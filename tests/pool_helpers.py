"""What the tests of the pool on real Slurm have in common."""

from slurm_miso.model.lease import LEASE_NAME
from tests.helpers import steps_of, wait_for

# What a whole-GPU job finds on the cards that Slurm gave it.
MODES = (
    "python -c 'import os; from slurm_miso.nvidia import driver\n"
    'with driver.session(): print(*(driver.mig_mode(int(it)) for it in os.environ["SLURM_JOB_GPUS"].split(",")))\''
)
OUT_OF_MIG_MODE = "(False, False)"


def leases(cluster, states="pending,running,completing"):
    return cluster.run("squeue", "-h", "-t", states, "-n", LEASE_NAME, "-o", "%i").stdout.split()


def make_progress(cluster, *names):
    before = {name: len(steps_of(cluster.directory, name)) for name in names}
    wait_for(lambda: all(len(steps_of(cluster.directory, name)) > before[name] + 3 for name in names))


def assert_all_is_slurms_again(cluster):
    wait_for(lambda: not leases(cluster))
    for node in cluster.run("sinfo", "-hN", "-o", "%N").stdout.split():
        count = sum(gpu["node"] == node for gpu in cluster.status()["gpus"])
        job = cluster.submit(MODES, f"--nodelist={node}", gres=f"gpu:{count}")
        assert cluster.ended(job) == "COMPLETED" and cluster.log(job).split() == [*OUT_OF_MIG_MODE.split()] * count
