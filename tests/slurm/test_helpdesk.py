"""What `explain` and `status` tell a helpdesk, on real Slurm."""

import json
import time

import pytest

from tests.faults.chaos import frozen
from tests.helpers import wait_for

pytestmark = pytest.mark.slurm


def explained(cluster, job):
    return json.loads(cluster.run("slurm-miso", "explain", "--json", job).stdout)


def test_explain_estimates_a_start_and_says_how_each_job_ended(cluster):
    first = cluster.submit("touch a.began; until [ -e a.stop ]; do sleep 0.1; done; exit 3", "--time=10", gres="mig:7")
    wait_for(lambda: cluster.has_begun("a"))
    second, third = (cluster.submit("true", "--time=20", gres="mig:7") for _ in range(2))
    estimate_s = wait_for(lambda: explained(cluster, third)["now"]["start_estimate_s"])
    assert estimate_s - time.time() == pytest.approx(30 * 60, abs=120)
    assert "Estimated start" in cluster.run("slurm-miso", "explain", second).stdout

    cluster.run("scancel", second)
    cluster.release("a")
    assert cluster.ended(third) == "COMPLETED"
    expected = "it failed with exit code 3 (FAILED)", "it was cancelled while it waited (CANCELLED)"
    assert (explained(cluster, first)["ending"], explained(cluster, second)["ending"]) == expected
    # The daemon notes it too, for when slurmctld has forgotten the job.
    wait_for(lambda: expected[0] in (cluster.layout.directory / f"spool/stories/{first}.json").read_text())


def test_a_node_failure_a_drain_and_a_reservation_are_shown(start_cluster):
    cluster = start_cluster(nodes=2)
    job = cluster.occupy("a", "--time=5")
    wait_for(lambda: cluster.has_begun("a") and explained(cluster, job)["events"])
    failed = cluster.field(job, "NodeList")
    terms = "StartTime=now+2hours", "Duration=60", "Users=root", "Nodes=ALL", "Flags=maint,ignore_jobs"
    cluster.run("scontrol", "create", "reservation", "ReservationName=service", *terms)
    with frozen(cluster, f"slurmd-{failed}.pid"):
        cluster.run("scontrol", "update", f"NodeName={failed}", "State=DOWN", "Reason=power [b]supply")
        wait_for(lambda: f"requeued the job: its node, {failed}, failed" in str(explained(cluster, job)["events"]))
        shown = cluster.run("slurm-miso", "status").stdout
    assert f"{failed}: Slurm has the node in the state DOWN (power [b]supply)" in shown
    assert "n1,n2: the reservation service has the node from" in shown
