"""Real Snakemake and submitit, on a site that routes."""

import json
import shutil
import sys

import pytest

from tests.helpers import gpu_user, text_of
from tests.routing import explained, leases, needs_recent_slurm, states

pytestmark = [pytest.mark.slurm, needs_recent_slurm]

SWEEP = f"""
import json, subprocess, submitit

def work(mib):
    subprocess.run({gpu_user("%d", 5, 1.5)!r} % mib, shell=True, check=True)
    return mib

executor = submitit.AutoExecutor(folder="logs")
executor.update_parameters(gpus_per_node=1, timeout_min=5)
print(json.dumps([job.result() for job in executor.map_array(work, [1500] * 9 + [30000] + [1500] * 2)]))
"""
SNAKEFILE = f"""
rule all:
    input: expand("seed{{number}}.txt", number=range(3))

rule train:
    output: "seed{{number}}.txt"
    resources: gpu=1, runtime=5, mem_mb=100, slurm_partition="main"
    shell: "{gpu_user(1500, 5, 1.5)} > {{output}}"
"""


def with_slurm_conf_restored(cluster):
    """Snakemake drops SLURM_CONF, without which a client would look for a controller by DNS."""
    (shims := cluster.directory / "shims").mkdir()
    for name in ("srun", "sbatch", "squeue", "sinfo", "scontrol", "scancel", "sacct", "sacctmgr", "sshare"):
        real, conf = shutil.which(name), cluster.environment["SLURM_CONF"]
        (shims / name).write_text(f'#!/bin/sh\nSLURM_CONF={conf} exec {real} "$@"\n')
        (shims / name).chmod(0o755)
    return cluster.environment | {"PATH": f"{shims}:{cluster.environment['PATH']}", "HOME": str(cluster.directory)}


def test_submitit_never_reads_a_failure_that_a_slice_has_caused(start_cluster):
    pytest.importorskip("submitit")
    cluster = start_cluster(pool=True, route=True, gpus=3)
    results = json.loads(cluster.run(sys.executable, "-c", SWEEP).stdout.splitlines()[-1])
    assert results == [1500] * 9 + [30000] + [1500] * 2 and not leases(cluster)
    assert "runs submitit, which reports a failure" in explained(cluster, "1_9")


def test_snakemakes_gpu_rules_run(start_cluster):
    pytest.importorskip("snakemake_executor_plugin_slurm")
    cluster = start_cluster(pool=True, route=True, gpus=2)
    (cluster.directory / "Snakefile").write_text(SNAKEFILE)
    options = "--executor=slurm", "--jobs=3", "--slurm-no-account", "--slurm-status-command=squeue"
    haste = "--slurm-init-seconds-before-status-checks=2", "--seconds-between-status-checks=2"
    cluster.run(sys.executable, "-m", "snakemake", *options, *haste, env=with_slurm_conf_restored(cluster))
    assert all(text_of(cluster.directory / f"seed{number}.txt").startswith("finished") for number in range(3))
    assert set(states(cluster).values()) == {"COMPLETED"}
    assert "runs snakemake" in explained(cluster, "1")
