"""Start estimates, the causes of requeues, and the unused time of leases."""

from dataclasses import replace

import pytest

from slurm_miso.cli.status.explain import _with_runs
from slurm_miso.daemon.control.slurm_rules import start_estimates
from slurm_miso.model.daemon_status import Event, LeaseStatus
from slurm_miso.model.endings import Ending
from slurm_miso.model.messages import Phase
from slurm_miso.slurm.lease_usage import LeaseUsage, lease_usage
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import LEFT, RIGHT, WHOLE, Scene


def test_estimates_follow_the_queue_and_the_slots():
    scene = Scene()
    scene.now_s = 1199.9
    scene.add("1", LEFT, limit_s=600)
    scene.add("2", RIGHT, limit_s=1200)
    scene.add("3", ask="4", limit_s=6000, priority=9)
    scene.add("4", ask="3", priority=8)
    scene.add("5", ask="7", priority=7)
    scene.tick()
    assert start_estimates.estimate(scene.config, scene.snapshot, ()) == {"3": 1800, "4": 2400}


def test_estimates_count_the_sizes_that_the_policy_cuts():
    scene = Scene()
    scene.now_s, scene.config = 1199.9, scene.config.with_policy("whole")
    scene.add("1", WHOLE, limit_s=600)
    for job_id in "234":
        scene.add(job_id, ask="1", limit_s=3600)
    scene.tick()
    first, second, third = sorted(start_estimates.estimate(scene.config, scene.snapshot, ()).values())
    assert first == 1800 and second >= first + 3600 and third >= second + 3600


def test_slurms_plan_for_a_lease_is_the_estimate_of_its_job():
    scene = PoolScene()
    scene.add("1")
    scene.tick()
    lease = LeaseStatus("7", "waiting", None, None, 6000, None, "")
    assert start_estimates.estimate(scene.config, scene.snapshot, [lease]) == {"1": 6000}


@pytest.mark.parametrize(
    ("mode", "node", "expected"),
    [("", "down", "its node, n, failed"), ("requeue", "mixed", "it was preempted"), ("", "mixed", "scontrol requeue")],
)
def test_a_requeue_by_slurm_is_logged_once_with_its_cause(mode, node, expected):
    scene = Scene()
    scene.add("1", LEFT, preempt_mode=mode)
    scene.tick()
    scene.requeued("1")
    scene.node = replace(scene.node, state=node)
    scene.tick()
    assert [expected in text for text in scene.events] == [True]
    scene.tick()
    assert scene.events == []


def test_our_own_requeue_is_not_logged_as_slurms():
    scene = Scene()
    scene.add("1", LEFT)
    scene.tick(("1", RIGHT))
    scene.says("1", Phase.SAVED)
    scene.tick()
    scene.requeued("1")
    scene.tick()
    assert scene.events == []


def test_slurmdbds_record_replaces_the_daemons_guess():
    logged = Event(10, "Started"), Event(101, "Slurm requeued the job: most likely"), Event(150, "Resumed")
    runs = Ending("1", "PREEMPTED", 100), Ending("1", "NODE_FAIL", 300, node="n"), Ending("1", "TIMEOUT", 900)
    assert [event.text for event in _with_runs(logged, runs, has_ended=True)] == [
        "Started",
        "Slurm requeued the job: it was preempted (PREEMPTED)",
        "Resumed",
        "Slurm requeued the job: its node, n, failed (NODE_FAIL)",
        "The job ended: it reached its time limit (TIMEOUT)",
    ]


def test_leased_time_is_unused_where_no_slice_of_its_node_covers_it():
    leases = [("a", 0, 7200, 0), ("b", 0, 3600, 0)]
    jobs = [("a", 0, 3600, 7), ("a", 3600, 9000, 3), ("b", 0, 3600, 1), ("c", 0, 3600, 7)]
    assert lease_usage(leases, jobs, {"a": 7, "b": 4}) == LeaseUsage(2, 3, round(4 / 7 + 3 / 4, 6))
