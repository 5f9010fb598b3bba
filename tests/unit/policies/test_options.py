"""Queue orders, admission by load, kept slices, and who is profiled with whom."""

import pytest

from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Floor, Gpu
from tests.unit.policies.scenes import A100, FLAT, HALF, NOW_S, STEEP, WHOLE, plan, running, sizes, waiting

TWO = [Gpu("n", 0, A100), Gpu("n", 1, A100)]
QUEUE = [
    waiting(name, floor=WHOLE, rates=STEEP, started=True, total=7 * left_s, served_s=served_s)
    for name, left_s, served_s in (
        ("first", 9000, 8000),
        ("short", 400, 9000),
        ("fresh", 9000, 10),
        ("ripe", 9000, 4900),
    )
]


@pytest.mark.parametrize(
    ("order", "lengths_s", "winner"),
    [
        ("fifo", (), "first"),
        ("shortest", (), "short"),
        ("las", (), "fresh"),
        ("gittins", (), "fresh"),
        ("gittins", (4000.0, 5000.0) * 10 + (10.0**6,), "ripe"),
    ],
)
def test_whose_turn_it_is(order, lengths_s, winner):
    assert sizes(plan(*QUEUE, rules=Rules(order=order), lengths_s=lengths_s)) == {winner: "7g"}


def test_under_fifo_a_running_job_is_never_put_back():
    jobs = running("a", "7g.40gb", floor=WHOLE, rates=STEEP, total=10**7), waiting("b", floor=WHOLE, priority=100)
    assert sizes(plan(*jobs)) == {"a": None, "b": "7g"}
    assert sizes(plan(*jobs, rules=Rules(order="fifo"))) == {}


def test_admission_by_load_overshoots_by_one_job_and_starves_nobody():
    jobs = [waiting(name, floor=Floor(compute=2)) for name in "abc"]
    made = plan(*jobs, rules=Rules(max_load=0.3))
    assert set(sizes(made)) == {"a", "b"} and "holds new jobs back" in made.waiting["c"]
    overdue = waiting("c", submitted_s=NOW_S - 10**5)
    assert "c" in sizes(plan(*jobs[:2], overdue, rules=Rules(max_load=0.3)))


def test_kept_room_is_lent_only_to_jobs_that_can_give_it_back():
    rules, pinned = Rules(kept_sizes=(3,)), [waiting(name, floor=HALF, resizable=False) for name in "ab"]
    assert [change.place.start for change in plan(*pinned, rules=rules).changes] == [0]
    assert len(plan(pinned[0], waiting("c", floor=HALF), rules=rules).changes) == 2


def test_it_is_taken_back_from_the_job_that_loses_least_and_no_more_than_is_kept():
    slow = {"floor": HALF, "restart_cost_s": 10**4, "total": 10**6, "priority": 10**4}
    busy = running("steep", "7g.40gb", gpu=1, rates=STEEP, **slow), running("flat", "7g.40gb", rates=FLAT, **slow)
    urgent = [waiting(name, floor=HALF, resizable=False, urgent=True) for name in "uv"]
    assert sizes(plan(*busy, *urgent, gpus=TWO)) == {}
    assert set(sizes(plan(*busy, *urgent, gpus=TWO, rules=Rules(kept_sizes=(3,))))) == {"flat", "u"}


@pytest.mark.parametrize(
    ("facts", "shares"),
    [({}, True), ({"user": 7}, False), ({"movable": False}, False), ({"floor": Floor(compute=3)}, False)],
)
def test_only_one_users_jobs_that_can_save_are_profiled(facts, shares):
    made = plan(running("a", "4g.20gb"), running("b", "3g.20gb", 4, **facts), policy="miso")
    assert any(change.place.shared for change in made.changes) == shares
