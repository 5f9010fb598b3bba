"""What routing does on any release of Slurm: static MIG names, jobs that were routed as submitted, and `doctor`."""

import json
import re

import pytest

from tests.helpers import WHOLE, wait_for
from tests.routing import IS_RECENT, explained

pytestmark = pytest.mark.slurm


def test_a_static_name_is_served_as_it_is_submitted_and_a_whole_gpu_is_left_to_slurm(start_cluster):
    partitions = ("PartitionName=other Nodes=ALL",)
    cluster = start_cluster(pool=True, gpus=2, settings={"route_partitions": ["main"]}, slurm_lines=partitions)
    show = 'echo "$SLURM_MISO_PROFILE $SLURM_GPUS_ON_NODE"'
    cleaned = "env -u SLURM_MISO_ROUTED_JOB -u CUDA_VISIBLE_DEVICES srun -Q --gpus=1 true"
    # Without -Q, srun says so if a step had to wait for the end of the one before it.
    steps = f"srun -Q sh -c '{show}'; srun -Q --gres=gpu:1 true; srun -Q --gpus=1 --mem-per-gpu=10 true"
    script = f'set -e; {steps}; {cleaned}; echo "$SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE"'
    expected = {
        "--gres=gpu:1 --mem=50": " 1\n1 50\n",
        "--gres=gpu:1g.5gb:1 --mem=50": "1g.5gb 1\n1 50\n",
        "--gpus-per-task=1g.5gb:1 --ntasks=1 --mem=50": "1g.5gb 1\n1 50\n",
        "--gpus=nvidia_a100-sxm4-40gb_2g.10gb:1 --cpus-per-gpu=3 --mem-per-gpu=500": "2g.10gb 1\n3 500\n",
        "--gres=gpu:1g.10gb:1 --mem=50 --no-requeue": "2g.10gb 1\n1 50\n",
    }
    jobs = {options: cluster.submit(script, *options.split(), gres=None) for options in expected}
    assert {options: cluster.ended(job) and cluster.log(job) for options, job in jobs.items()} == expected
    for command in ("srun --gres=gpu:1g.5gb:1", "salloc --gpus=1g.5gb:1 srun"):
        assert cluster.run(*command.split(), "sh", "-c", show).stdout == "1g.5gb 1\n"
    assert cluster.run("srun", "--partition=other", "--gres=gpu:1g.5gb:1", "true", check=False).returncode

    running = cluster.occupy("joined", gres="gpu:1g.5gb:1")
    wait_for(lambda: cluster.has_begun("joined"))
    assert cluster.run("srun", f"--jobid={running}", "--overlap", "--gpus=1", "sh", "-c", show).stdout == "1g.5gb 1\n"
    cluster.release("joined")

    # The release rewrote a request for a whole GPU as it was submitted, into a job like this one.
    earlier = cluster.submit(show, "--hold", "--time=5", gres="mig")
    wait_for(lambda: "JobHeldUser" in cluster.field(earlier, "admin_comment"))  # the daemon's last edit
    ticket = cluster.field(earlier, "admin_comment").replace("]", ",routed=gpu]")
    cluster.run("scontrol", "update", f"JobId={earlier}", f"AdminComment={ticket}")
    cluster.run("scontrol", "release", earlier)
    assert (cluster.ended(earlier), cluster.log(earlier)) == ("COMPLETED", f"{WHOLE} 1\n")

    checks = json.loads(cluster.run("slurm-miso", "doctor", "--no-job", "--json", check=False).stdout)["checks"]
    assert [it["status"] for it in checks if it["check"] == "routing"] == ["ok" if IS_RECENT else "warning"]
    assert ("Slurm before 23.02" in explained(cluster, jobs["--gres=gpu:1 --mem=50"])) != IS_RECENT


@pytest.mark.accounting
def test_doctor_finds_misspelt_names(start_cluster):
    names = {"route_qos": ["Normal", "nromal"], "route_accounts": ["main", "mian"], "route_partitions": ["gpus"]}
    cluster = start_cluster(pool=True, accounting=True, settings=names)
    said = cluster.run("slurm-miso", "doctor", "--no-job", "--json", check=False).stdout
    assert set(re.findall(r"names (\w+), which Slurm does not know", said)) == {"nromal", "mian", "gpus"}
