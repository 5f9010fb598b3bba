"""Each rule that a plan must keep, with a plan that breaks it."""

import math

import numpy as np
import pytest
from msgspec.structs import replace

from slurm_miso.policies import Change, Floor, Gpu, Node, Place, Plan, PlanRefused, Snapshot, validate
from slurm_miso.policies.validation import call_policy
from tests.unit.policies.scenes import A100, HALF, NOW_S, plan, running, waiting

LEFT, RIGHT, WHOLE = Place("n", 0, "4g.20gb", 0), Place("n", 0, "3g.20gb", 4), Place("n", 0, "7g.40gb", 0)
A, B = running("a", "4g.20gb"), waiting("b")


def share(part="3g.20gb", cap=50):
    return Place.mps_share(("n", 0), A100, cap, part)


def check(jobs, places, gpu=None, uses_mps=True, **facts):
    snapshot = Snapshot(NOW_S, (Gpu("n", 0, A100, **gpu or {}),), tuple(jobs), **facts)
    validate(snapshot, Plan(tuple(Change(*it, "why") for it in places.items())), uses_mps=uses_mps)


@pytest.mark.parametrize(
    ("jobs", "places", "facts", "message"),
    [
        ([A, B], {"b": WHOLE}, {}, "overlaps the slice of job a"),
        ([waiting("a"), B], {"a": LEFT, "b": LEFT}, {}, "overlaps the slice of job b"),
        ([A, B], {"b": share()}, {}, "overlaps the slice of job a"),
        ([B], {"b": replace(RIGHT, start=2)}, {}, "only at slot 0, 4"),
        ([B], {"b": replace(RIGHT, profile="3g.40gb")}, {}, "has only the profiles 1g.5gb"),
        ([B], {"b": replace(RIGHT, gpu=1)}, {}, "no such GPU"),
        ([B], {"b": replace(RIGHT, start=np.int64(4))}, {}, "plain str and int"),
        ([B], {"b": "3g.20gb"}, {}, "must be a Place"),
        ([B], {"b": replace(RIGHT, part="1g.5gb")}, {}, "only to a share"),
        ([waiting("b", floor=Floor(30_000))], {"b": LEFT}, {}, "below the job's floor"),
        ([waiting("b", floor=HALF)], {"b": share("1g.5gb")}, {}, "below the job's floor"),
        ([waiting("b", floor=Floor(most_compute=3))], {"b": LEFT}, {}, "at most 3 compute slices"),
        ([B], {"c": LEFT}, {}, "no job 'c'"),
        ([A], {"a": LEFT}, {}, "leaves it where it is"),
        ([replace(A, resizable=False)], {"a": None}, {}, "is pinned"),
        ([replace(A, movable=False)], {"a": WHOLE}, {}, "not movable"),
        ([A], {"a": None}, {"gpu": {"open": False}}, "on a closed GPU"),
        ([B], {"b": LEFT}, {"gpu": {"open": False}}, "GPU is closed"),
        ([B], {"b": LEFT}, {"gpu": {"blocked": 0b1000}}, "blocked slots"),
        ([waiting("b", nodes=frozenset("m"))], {"b": LEFT}, {}, "may not run on that node"),
        ([waiting("b", cpus=3)], {"b": LEFT}, {"nodes": {"n": Node(2, 0)}}, "3 more CPUs on n, and 2 are free"),
        ([waiting("b", ram_mib=9)], {"b": LEFT}, {"nodes": {"n": Node(2, 8)}}, "9 more MiB of RAM"),
        ([replace(A, quotas=("lab",))], {"a": WHOLE}, {"quotas": {"lab": 2}}, "3 more compute slices under"),
        ([B], {"b": share()}, {"uses_mps": False}, "does not set `uses_mps`"),
        ([A, waiting("b", user=7)], {"a": share(), "b": share()}, {}, "another user"),
        ([A, B], {"a": share(), "b": share("7g.40gb")}, {}, "more than the slice"),
        ([B], {"b": share(part="")}, {}, "`part` must name"),
        ([B], {"b": share(cap=0)}, {}, "between 1 and 100"),
        ([waiting("b", may_share=False)], {"b": share()}, {}, "failed under MPS"),
    ],
)
def test_a_place_that_breaks_a_rule_is_refused(jobs, places, facts, message):
    with pytest.raises(PlanRefused, match=message):
        check(jobs, places, **facts)


@pytest.mark.parametrize(
    ("jobs", "places", "facts"),
    [
        pytest.param([A, running("b", "3g.20gb", 4)], {"a": RIGHT, "b": LEFT}, {}, id="a swap"),
        pytest.param([waiting("b", resizable=False)], {"b": WHOLE}, {}, id="the start of a pinned job"),
        pytest.param([A, B], {"a": share(), "b": share("4g.20gb")}, {}, id="one user's jobs under MPS"),
        pytest.param([replace(A, floor=Floor(10**6)), B], {"b": RIGHT}, {"gpu": {"blocked": 1}}, id="others' faults"),
        pytest.param([replace(A, nodes=frozenset())], {"a": WHOLE}, {}, id="a resize on the job's own node"),
        pytest.param([waiting("a", place=share(), floor=Floor(30_000))], {"a": share(cap=14)}, {}, id="a new cap"),
        pytest.param(
            [replace(A, cpus=4, quotas=("lab",)), waiting("b", cpus=4, quotas=("lab",))],
            {"b": RIGHT, "a": None},
            {"nodes": {"n": Node(0, 0)}, "quotas": {"lab": -5}},
            id="resources that the plan itself releases",
        ),
    ],
)
def test_a_sound_plan_is_accepted(jobs, places, facts):
    assert check(jobs, places, **facts) is None


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (None, "returned None, which is not a Plan"),
        (Plan(iter(())), "tuple of Change"),
        (Plan((("b", LEFT, "why"),)), "tuple of Change"),
        (Plan((Change(["b"], LEFT, "why"),)), "no job"),
        (Plan((Change("b", LEFT, "why"), Change("b", RIGHT, "why"))), "more than one change"),
        *((Plan((Change("b", LEFT, reason),)), "a reason must") for reason in (None, "a\nb", "\ud800", "x" * 501)),
        (Plan(waiting=["b"]), "Plan.waiting"),
        (Plan(waiting={"b": []}), "a reason must"),
        *((Plan(wake_at_s=at_s), "wake_at_s") for at_s in (NOW_S, math.nan, math.inf, "soon")),
        *((Plan(memory={"a": it}), "plain JSON") for it in ((1,), {1}, {1: 2}, math.nan, object(), np.ones(2), LEFT)),
        (Plan(memory=None), "plain JSON"),
    ],
)
def test_a_malformed_plan_is_refused(plan, message):
    with pytest.raises(PlanRefused, match=message):
        validate(Snapshot(NOW_S, (Gpu("n", 0, A100),), (B,)), plan)


def test_a_policy_that_raises_is_refused_and_cannot_edit_the_stored_memory():
    class Faulty:
        def plan(self, snapshot, memory):
            memory["seen"].append(2)
            return {}["job"]

    memory = {"seen": [1]}
    with pytest.raises(PlanRefused, match=r"raised KeyError\('job'\) at .*test_validation.py, line \d+"):
        call_policy(Faulty(), Snapshot(NOW_S, (), ()), memory)
    assert memory == {"seen": [1]}


def test_no_policy_may_cap_threads_on_a_card_that_then_computes_wrongly():
    hopper = Gpu("n", 0, replace(A100, allows_mps_caps=False))
    snapshot = Snapshot(NOW_S, (hopper,), (B,))
    with pytest.raises(PlanRefused, match="`cap` must be 100"):
        validate(snapshot, Plan((Change("b", share(cap=50), "why"),)), uses_mps=True)
    packed = plan(waiting("b", may_share=True), gpus=[hopper], policy="mps")
    validate(snapshot, packed, uses_mps=True)
    assert [(it.place.shared, it.place.cap) for it in packed.changes] == [(True, 100)]
