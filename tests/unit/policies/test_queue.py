"""The parts that every model of the queue shares."""

import math

import pytest

from slurm_miso import catalogue
from slurm_miso.model.snapshot import Floor, Gpu, Job, Snapshot
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.queue import OfferedSizes, SlotTimeline, run_limit_s

A100 = catalogue.gpu_model("A100-40GB")


def test_a_policys_queue_is_in_slurms_order():
    jobs = (
        Job("preemptible qos", 0, qos_depth=1, tier=9, priority=900),
        Job("low tier", 1, priority=500),
        Job("older", 2, tier=1, priority=5),
        Job("younger", 3, tier=1, priority=5),
        Job("high priority", 4, tier=1, priority=6),
    )
    queue = PlanBuilder(Snapshot(10, (Gpu("n", 0, A100),), jobs)).queue()
    assert [job.id for job in queue] == ["high priority", "older", "younger", "low tier", "preemptible qos"]


@pytest.mark.parametrize(("sizes", "compute"), [((1, 2, 3, 4, 7), 2), ((3, 7), 3), ((7,), 7), ((1,), 0)])
def test_the_smallest_size_is_one_that_the_policy_cuts(sizes, compute):
    assert OfferedSizes([A100], lambda model: sizes).least_compute(Floor(memory_mib=6000)) == compute


@pytest.mark.parametrize(
    ("facts", "share", "limit_s"),
    [
        ({"limit_s": 600, "limit_stretches": True}, 1.0, 600),
        ({"limit_s": 600, "limit_stretches": True}, 0.25, 3000),
        ({"limit_s": 600, "limit_stretches": True, "started": True}, 0.25, 3030),
        ({"limit_s": 600}, 0.25, 600),
        ({"limit_stretches": True}, 0.25, math.inf),
    ],
)
def test_only_a_limit_for_a_whole_gpu_is_stretched(facts, share, limit_s):
    assert run_limit_s(Job("1", 0, **facts), share) == limit_s


def test_a_size_is_free_once_all_of_its_slots_are():
    half, small = A100.profile("3g.20gb"), A100.profile("1g.5gb")
    timeline = SlotTimeline(A100, 100, blocked=small.mask(0))
    timeline.hold(small, 4, 300)
    timeline.hold(small, 5, 200)
    assert timeline.earliest(small) == (100, 1)
    assert timeline.earliest(half) == (300, 4)
    assert timeline.earliest(A100.whole) is None
