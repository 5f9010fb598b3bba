"""Slurm's options that speak of GPUs, and its two ways to ask without waiting, on real Slurm."""

import re
import time
from datetime import datetime

import pytest

from tests.helpers import wait_for

pytestmark = pytest.mark.slurm
SHOW = 'srun -n1 true && echo "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE ${SLURM_NTASKS:-1}"'


def test_options_for_each_gpu_work_or_are_refused_with_the_right_spelling(start_cluster):
    small = "PartitionName=small Nodes=ALL DefCpuPerGPU=2"
    cluster = start_cluster(pool=True, gpus=2, dedicated=1, slurm_lines=("DefCpuPerGPU=3", "DefMemPerGPU=700", small))
    wait_for((cluster.layout.directory / "state/gpu_defaults").exists)
    expected = {
        "": "3 700 1",
        "--partition=small": "2 700 1",
        "--cpus-per-gpu=8 --mem=300": "8 300 1",
        "--cpus-per-task=1": "1 700 1",
        "--ntasks=4": "4 700 4",
    }
    jobs = {options: cluster.submit(SHOW, *options.split(), gres="mig:1") for options in expected}
    assert {options: cluster.ended(job) and cluster.log(job).strip() for options, job in jobs.items()} == expected
    for command, spelling in (
        ("sbatch --mem-per-gpu=2G --wrap", "--mem=2G"),
        ("srun --cpus-per-gpu=2", "--cpus-per-task=2"),
        ("salloc --ntasks-per-gpu=2", "--ntasks=2"),
    ):
        program, *options = command.split()
        refused = cluster.run(program, "--gres=mig", *options, "true", check=False)
        assert refused.returncode and spelling in refused.stderr, refused.stderr

    def predicted_wait_s(program, *options):
        said = cluster.run(program, "--test-only", "--gres=mig", *options, "true").stderr
        return datetime.fromisoformat(re.search(r"to start at (\S+)", said)[1]).timestamp() - time.time()

    wait_for(lambda: max(predicted_wait_s("sbatch", "--wrap"), predicted_wait_s("srun")) < 60)
    assert cluster.run("srun", "--immediate", "--gres=mig:1", "echo", "ran").stdout == "ran\n"
    cluster.occupy("whole", "--time=60", gres="gpu:1")
    wait_for(lambda: cluster.has_begun("whole"))
    cluster.occupy("running", "--time=30", gres="mig:7")
    wait_for(lambda: cluster.has_begun("running"))
    cluster.occupy("waiting", "--time=10", gres="mig:7")
    # Slurm alone would say 25 minutes at most: the limits of the waiting job and of its lease.
    wait_for(lambda: 37 * 60 < predicted_wait_s("sbatch", "--wrap") < 42 * 60)
