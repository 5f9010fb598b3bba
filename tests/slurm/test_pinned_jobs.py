"""What users and operators are told of a job that its wrapper has pinned."""

import pytest

from tests.helpers import stepper, wait_for

pytestmark = pytest.mark.slurm
REASON = "--stage NAME"


def test_the_reason_is_shown_while_the_job_runs_and_after_its_end(cluster):
    job = cluster.submit(f"slurm-miso run --rerunnable -- true\nslurm-miso run --rerunnable -- {stepper('a')}")
    wait_for(lambda: REASON in cluster.job(job).get("reason", ""))
    refused = cluster.run("slurm-miso", "resize", job, "3g", check=False)
    assert refused.returncode and REASON in refused.stderr
    other = cluster.occupy("other", gres="mig:7")
    wait_for(lambda: "cannot be moved" in cluster.field(other, "admin_comment"))
    cluster.release("a", "other")
    assert (cluster.ended(job), cluster.field(job, "RestartCnt")) == ("COMPLETED", "0")
    assert cluster.run("slurm-miso", "explain", job).stdout.count(REASON) == 1
