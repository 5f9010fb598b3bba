"""The three steps that score a job: feasibility, value and priority."""

import pytest

from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Floor, Gpu, Snapshot
from slurm_miso.policies.adaptive.feasibility import feasibility_of
from slurm_miso.policies.adaptive.job_table import JobTable, RowCache
from slurm_miso.policies.adaptive.priority import priority_of
from slurm_miso.policies.adaptive.value import value_of
from tests.unit.policies.scenes import A100, FLAT, HALF, NOW_S, PRIOR, running, waiting

OVERDUE = {"submitted_s": NOW_S - 10**5}
KEEP_3G = Rules(kept_sizes=(3,))


def table_of(*jobs, rules=None, **facts):
    return JobTable(Snapshot(NOW_S, (Gpu("n", 0, A100),), jobs, **facts), rules or Rules(), RowCache(PRIOR))


def with_work(name, left_s, **facts):
    """A job that runs at the same speed on every size, with this much work left."""
    return waiting(name, rates=FLAT, total=10 * left_s, **facts)


@pytest.mark.parametrize(
    ("job", "facts", "sizes"),
    [
        pytest.param(waiting("a"), {}, [1, 2, 3, 4, 7], id="no floor"),
        pytest.param(waiting("a", floor=HALF), {}, [3, 4, 7], id="a floor"),
        pytest.param(waiting("a", floor=Floor(10**6)), {}, [], id="a floor above the GPU"),
        pytest.param(waiting("a", floor=Floor(most_compute=2)), {}, [1, 2], id="a ceiling"),
        pytest.param(
            waiting("a", floor=HALF, resizable=False), {"rules": Rules(pinned_may_grow=False)}, [3], id="pinned"
        ),
        pytest.param(waiting("a", floor=HALF, resizable=False), {}, [3, 4], id="may grow, within the reserve"),
        pytest.param(waiting("a", quotas=("x", "y")), {"quotas": {"x": 5, "y": 2}}, [1, 2], id="the tightest quota"),
        pytest.param(waiting("a"), {"quotas": {"x": 0}}, [1, 2, 3, 4, 7], id="another user's quota"),
        pytest.param(running("a", "2g.10gb", quotas=("x",)), {"quotas": {"x": 1}}, [1, 2, 3], id="quota that it holds"),
    ],
)
def test_feasible_sizes(job, facts, sizes):
    feasible = feasibility_of(table_of(job, **facts)).sizes[A100][0]
    assert [profile.compute for profile, flag in zip(A100.profiles, feasible, strict=True) if flag] == sizes


@pytest.mark.parametrize(
    ("job", "may_move", "may_use_kept"),
    [
        pytest.param(running("a", "1g.5gb"), True, True, id="resizable"),
        pytest.param(running("a", "1g.5gb", movable=False), False, True, id="starting up"),
        pytest.param(running("a", "1g.5gb", restarts=19), True, False, id="one restart left"),
        pytest.param(running("a", "1g.5gb", restarts=20), False, False, id="no restart left"),
        pytest.param(running("a", "1g.5gb", resizable=False), False, False, id="pinned"),
        pytest.param(waiting("a", resizable=False), True, False, id="pinned and waiting"),
        pytest.param(waiting("a", resizable=False, urgent=True), True, True, id="urgent"),
        pytest.param(waiting("a", resizable=False, **OVERDUE), True, True, id="overdue"),
    ],
)
def test_feasible_moves(job, may_move, may_use_kept):
    found = feasibility_of(table_of(job, rules=KEEP_3G))
    assert (found.may_move[0], 0 not in found.barred_from_kept) == (may_move, may_use_kept)


HORIZON_S = 300  # with one job that has just arrived, on one GPU


@pytest.mark.parametrize(
    ("left_s", "facts", "discount"),
    [
        pytest.param(10**4, {}, 1.0, id="a first start is free"),
        pytest.param(10**4, {"started": True}, HORIZON_S / (HORIZON_S + 48), id="a restart is spread over the horizon"),
        pytest.param(64, {"started": True}, 64 / 112, id="or over the rest of a short job"),
        pytest.param(10**5, {"started": True, "restart_cost_s": 1000}, 2 / 3.6, id="a slow restart has a longer span"),
        pytest.param(
            64, {"started": True, "restarts": 10}, 64 / 112 * (1 - 54 / HORIZON_S), id="earlier restarts add a penalty"
        ),
    ],
)
def test_value_of_a_new_slice(left_s, facts, discount):
    assert value_of(table_of(with_work("a", left_s, **facts))).discounts[A100][0] == pytest.approx([discount] * 5)


@pytest.mark.parametrize(("jobs", "discount"), [(1, 0.8125), (2, 0.25), (9, 0.25)])
def test_value_of_a_whole_gpu_for_a_pinned_job_falls_with_the_load(jobs, discount):
    pinned = (waiting(str(number), resizable=False, rates=FLAT) for number in range(jobs))
    found = value_of(table_of(*pinned, rules=Rules(pinned_may_grow=True))).discounts[A100][0]
    assert found[-1] == pytest.approx(discount, rel=0.02) and found[0] == 1


@pytest.mark.parametrize(
    ("jobs", "left_s"),
    [
        pytest.param([with_work("a", 500, batches=1000)], 400, id="from its batches"),
        pytest.param([waiting("a")], 810, id="unknown"),
        pytest.param([waiting("a", worked_s=90)], 900, id="unknown, and it has run"),
        pytest.param([waiting("a"), with_work("b", 810 * 16)], 810 * 8, id="unknown, among long jobs"),
    ],
)
def test_value_of_the_work_left(jobs, left_s):
    assert value_of(table_of(*jobs)).left_s[0] == pytest.approx(left_s)


def priority(*jobs, **facts):
    table = table_of(*jobs, **facts)
    return priority_of(table, feasibility_of(table), value_of(table).left_s)


@pytest.mark.parametrize(
    ("order", "second", "ratio"),
    [
        pytest.param("worth", with_work("b", 8000), 0.5, id="eight times the work, half the weight"),
        pytest.param("worth", with_work("b", 1000, priority=4), 2, id="four times the priority, twice the weight"),
        pytest.param("shortest", with_work("b", 8000), 1 / 8, id="shortest"),
        pytest.param("fifo", with_work("b", 10), 0.5**0.5, id="fifo"),
        pytest.param("las", with_work("b", 10, served_s=4000), 1 / 4, id="the second queue"),
        pytest.param("las", with_work("b", 10, served_s=8000), 1 / 16, id="the third queue"),
    ],
)
def test_priority_weights(order, second, ratio):
    weights = priority(with_work("a", 1000), second, rules=Rules(order=order)).weights
    assert weights[1] / weights[0] == pytest.approx(ratio, rel=0.01)


@pytest.mark.parametrize(
    ("jobs", "escalated"),
    [
        pytest.param([waiting("a"), waiting("b", **OVERDUE)], [1], id="an overdue job"),
        pytest.param([waiting("a", worked_s=10**5, **OVERDUE)], [], id="time at work is not waiting"),
        pytest.param([running("a", "1g.5gb", **OVERDUE)], [], id="a running job"),
        pytest.param([waiting(str(n), **OVERDUE) for n in range(10)], list(range(8)), id="only the first eight"),
        pytest.param([waiting("a", floor=Floor(10**6), **OVERDUE)], [], id="a job that no GPU can hold"),
        pytest.param([waiting("a", nodes=frozenset("m"), **OVERDUE)], [], id="a job with no usable node"),
        pytest.param([waiting("a", **OVERDUE), waiting("b", urgent=True)], [1, 0], id="urgent before overdue"),
        pytest.param([waiting(name, floor=HALF, urgent=True) for name in "ab"], [0], id="up to the kept total"),
    ],
)
def test_priority_escalation(jobs, escalated):
    assert priority(*jobs, rules=KEEP_3G).escalated == escalated


def test_the_next_plan_is_due_when_a_job_becomes_overdue():
    jobs = waiting("a", **OVERDUE), waiting("b", submitted_s=NOW_S - 400), waiting("c")
    assert priority(*jobs, rules=Rules(max_wait_s=1000)).next_overdue_s == NOW_S + 600
