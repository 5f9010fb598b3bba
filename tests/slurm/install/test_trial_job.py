"""`doctor` submits a job, and so finds faults that no setting shows."""

import json

import pytest

from tests.helpers import wait_for

pytestmark = pytest.mark.slurm
NVML_UNKNOWN = 999


def trial(cluster):
    checks = json.loads(cluster.run("slurm-miso", "doctor", "--json", check=False).stdout)["checks"]
    return next((it["status"], it["finding"]) for it in checks if it["check"] == "test-job")


def test_the_job_runs_on_a_healthy_cluster_and_is_not_submitted_to_a_full_one(cluster):
    assert trial(cluster)[0] == "ok"
    assert cluster.run("squeue", "-h", "-t", "all", "-o", "%j %T").stdout == "slurm-miso-doctor COMPLETED\n"
    cluster.occupy("whole", gres="mig:7")
    wait_for(lambda: cluster.has_begun("whole"))
    assert trial(cluster)[0] == "skipped"


def test_a_gpu_that_cannot_make_a_slice_is_named_and_the_job_is_cancelled(cluster):
    cluster.emulator.fail("n1", "nvmlGpuInstanceCreateComputeInstance", NVML_UNKNOWN)
    status, finding = trial(cluster)
    assert status == "failed" and "n1: cannot create the compute instance" in finding
    wait_for(lambda: not cluster.run("squeue", "-h").stdout)


def test_a_job_that_does_not_get_its_slices_name_is_found(cluster):
    script = cluster.layout.directory / "hooks/task_prolog"
    script.write_text(script.read_text().replace("\nexit 0\n", "\necho unset CUDA_VISIBLE_DEVICES\n"))
    assert trial(cluster)[0] == "failed"
