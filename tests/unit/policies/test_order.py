"""Every policy keeps Slurm's order: tiers exactly, and priorities unless they are close."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Floor, Gpu, Node, Snapshot
from slurm_miso.policies import validate
from tests.unit.policies.scenes import A100, NOW_S, WHOLE, plan, running, sizes, waiting

EXACT, SMALL, HOUR_S = Rules(order="slurm"), Floor(most_compute=1), 3600
TWO_NODES = Gpu("n", 0, A100), Gpu("m", 0, A100)


def pinned(name, floor=SMALL, **facts):
    return waiting(name, floor=floor, resizable=False, **facts)


def blocker(**facts):
    return running("blocker", "1g.5gb", resizable=False, movable=False, **facts)


@pytest.mark.parametrize(
    ("first", "later", "rules", "is_passed"),
    [
        pytest.param({"priority": 4000}, {"priority": 1000}, Rules(), False, id="a far higher priority"),
        pytest.param({"priority": 1100}, {"priority": 1000}, Rules(), True, id="a close priority"),
        pytest.param({"priority": 1100}, {"priority": 1000}, Rules(priority_margin=0), False, id="no margin"),
        pytest.param({"tier": 2}, {"tier": 1, "priority": 9000}, Rules(priority_margin=1), False, id="a higher tier"),
        pytest.param({}, {"qos_depth": 1, "priority": 9000}, Rules(), False, id="a QOS that may preempt"),
        pytest.param({}, {}, EXACT, False, id="earlier, in exact order"),
        pytest.param({"tier": 2}, {"submitted_s": 0}, Rules(), False, id="a lower tier is overdue"),
        pytest.param({"priority": 9}, {"submitted_s": 0}, Rules(), True, id="a lower priority is overdue"),
        pytest.param({"priority": 9, "submitted_s": 9}, {"submitted_s": 0}, Rules(), False, id="all are overdue"),
    ],
)
def test_small_jobs_pass_a_large_one_only_if_it_does_not_outrank_them(first, later, rules, is_passed):
    made = plan(pinned("first", WHOLE, **first), *(pinned(str(n), **later) for n in range(14)), rules=rules)
    assert sizes(made) == (dict.fromkeys(map(str, range(7)), "1g") if is_passed else {"first": "7g"})


@pytest.mark.parametrize("policy", ["adaptive", "whole", "miso", "mps"])
def test_a_tier_holds_under_every_policy(policy):
    jobs = pinned("low", WHOLE, priority=9000), pinned("high", WHOLE, tier=1)
    assert sizes(plan(*jobs, policy=policy)) == {"high": "7g"}


def test_fifo_follows_slurms_queue_among_close_priorities():
    jobs = pinned("early", WHOLE, priority=1000), pinned("high", WHOLE, priority=1050)
    assert sizes(plan(*jobs, rules=Rules(order="fifo"))) == {"high": "7g"}


@pytest.mark.parametrize(
    ("ends_by_s", "limit_s", "stretches", "starts"),
    [
        (NOW_S + HOUR_S, 1800, False, True),
        (NOW_S + HOUR_S, 1800, True, False),
        (NOW_S + HOUR_S, 300, True, True),
        (NOW_S + HOUR_S, 2 * HOUR_S, False, False),
        (NOW_S + HOUR_S, None, False, False),
        (None, 300, False, False),
    ],
)
def test_an_outranked_job_is_backfilled_only_if_it_ends_in_time(ends_by_s, limit_s, stretches, starts):
    low = pinned("low", limit_s=limit_s, limit_stretches=stretches)
    made = plan(blocker(ends_by_s=ends_by_s), pinned("high", WHOLE, tier=1), low)
    assert sizes(made) == ({"low": "1g"} if starts else {})
    assert starts or made.waiting["low"] == "job high is ahead in Slurm's order, and this job could delay it"


def test_a_blocked_job_reserves_only_the_node_that_it_can_have_soonest():
    far = waiting("far", place=Place("m", 0, "1g.5gb", 0), movable=False, ends_by_s=NOW_S + HOUR_S)
    made = plan(blocker(ends_by_s=NOW_S + 60), far, pinned("high", WHOLE, tier=1), pinned("low"), gpus=TWO_NODES)
    assert [(change.job_id, change.place.node) for change in made.changes] == [("low", "m")]


def test_a_job_keeps_its_turn_for_the_cpus_that_other_mig_jobs_hold():
    jobs = blocker(cpus=60), pinned("high", tier=1, cpus=8), pinned("low", cpus=1)
    assert sizes(plan(*jobs, nodes={"n": Node(4, 1000)})) == {}


@pytest.mark.parametrize(
    ("high", "facts"),
    [
        pytest.param({"quotas": ("q",)}, {"quotas": {"q": 0}}, id="over its limit"),
        pytest.param({"nodes": frozenset()}, {}, id="no node suits it"),
        pytest.param({"floor": WHOLE}, {"policy": "static"}, id="the policy never cuts its size"),
    ],
)
def test_a_job_that_cannot_start_for_other_reasons_delays_nobody(high, facts):
    assert list(sizes(plan(pinned("high", tier=1, **high), pinned("low", Floor()), **facts))) == ["low"]


@pytest.mark.parametrize(
    ("resident", "rules", "is_evicted"),
    [({}, Rules(), True), ({"tier": 1}, Rules(), False), ({}, EXACT, False), ({"finish_by_s": 1e6}, Rules(), False)],
)
def test_an_overdue_job_evicts_only_a_job_that_neither_outranks_it_nor_has_a_deadline(resident, rules, is_evicted):
    made = plan(pinned("old", WHOLE, submitted_s=0), running("a", "7g.40gb", floor=WHOLE, **resident), rules=rules)
    assert sizes(made) == ({"a": None, "old": "7g"} if is_evicted else {})


def test_a_job_with_a_deadline_may_still_be_shrunk():
    assert sizes(plan(running("a", "7g.40gb", finish_by_s=1e6), pinned("b", submitted_s=0))) == {"a": "4g", "b": "1g"}


_REQUESTS = st.tuples(st.sampled_from([1, 2, 3, 7]), st.integers(0, 1), st.sampled_from([10, 11, 40]), st.booleans())


@given(st.lists(_REQUESTS, min_size=1, max_size=12))
def test_in_exact_order_the_jobs_that_start_on_a_node_are_the_head_of_the_queue(requests):
    jobs = [
        waiting(str(n), floor=Floor(compute=size), tier=tier, priority=priority, resizable=resizable)
        for n, (size, tier, priority, resizable) in enumerate(requests)
    ]
    gpus = Gpu("n", 0, A100), Gpu("n", 1, A100)
    made = plan(*jobs, gpus=gpus, rules=EXACT)
    validate(Snapshot(NOW_S, gpus, tuple(jobs)), made)
    queue = [job.id for job in sorted(jobs, key=lambda job: (-job.tier, -job.priority))]
    assert made.changes and set(sizes(made)) == set(queue[: len(made.changes)])
