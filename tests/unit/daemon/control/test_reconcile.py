"""The daemon's decisions, tick by tick, on facts that are written out."""

from dataclasses import replace

import pytest
from msgspec import structs

from slurm_miso.daemon.control.slurm_rules.node_choice import satisfies
from slurm_miso.model.cluster import State
from slurm_miso.model.controls import Controls, Hold
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import Phase, Verb
from slurm_miso.model.ticket import Assignment, Budget
from tests.unit.daemon.control.scene import A100, LEFT, RIGHT, WHOLE, Scene

WATCHED = {"sees_failed_allocations": True}


@pytest.fixture
def scene():
    return Scene()


@pytest.fixture
def swap(scene):
    """Two jobs have been asked to save."""
    scene.add("1", LEFT)
    scene.add("2", RIGHT)
    assert scene.tick(("1", RIGHT), ("2", LEFT)) == ["save 1", "save 2"]
    return scene


@pytest.mark.parametrize(
    ("policy", "limit", "size", "expected"),
    [
        ("adaptive", None, 3, ["save 1"]),
        ("static", None, 3, ["save 1"]),
        ("static", None, 7, []),
        ("whole", None, 3, []),
        ("mps", None, 3, []),
        ("adaptive", 4, 7, []),
    ],
)
def test_a_hold_stops_a_job_only_for_a_size_that_it_can_have(scene, policy, limit, size, expected):
    scene.add("1", LEFT, ask="1", most_compute=limit)
    scene.config, scene.controls = scene.config.with_policy(policy), Controls(holds={"1": Hold(900, size)})
    assert scene.tick() == expected


@pytest.mark.parametrize(("total", "movable"), [(4, True), (2, True), (1, False)])
def test_a_job_that_cannot_shrink_to_a_lowered_limit_is_left_running(scene, total, movable):
    scene.add("1", LEFT, ask="2", compute=4, quotas=("user",))
    scene.quotas = {"user": total}
    scene.tick()
    assert scene.seen["1"].movable == movable


def test_each_step_of_a_move_waits_for_the_one_before(swap):
    swap.says("1", Phase.SAVED)
    assert swap.tick() == []
    assert not swap.snapshot.gpus[0].open
    swap.says("2", Phase.SAVED)
    assert swap.tick() == ["go 1", "go 2"]
    assert swap.tick() == []
    swap.says("1", Phase.PARKED)
    swap.says("2", Phase.PARKED)
    swap.edit("2", gated=False)
    assert swap.tick() == ["gate 2", "requeue 1"]
    swap.edit("2", gated=True)
    assert swap.tick() == ["requeue 1", "requeue 2"]  # the first call's outcome is unknown, so it looks again
    swap.now_s = 1010.0
    swap.requeued("1")
    swap.requeued("2")
    del swap.slices["2"]
    assert swap.tick() == []  # still the second in which they were killed
    assert swap.tick(after_s=1) == ["admit 1"]  # the node still reports the slice that job 2 is to replace
    assert (swap.update().start_now, swap.update().ticket.assignment) == (True, Assignment(1, RIGHT))
    swap.edit("1", gated=False, ticket=swap.update().ticket)
    del swap.slices["1"]
    assert swap.tick() == ["admit 2"]


@pytest.mark.parametrize(
    "mishap",
    [
        pytest.param(lambda scene: scene.jobs.pop("2"), id="cancelled"),
        pytest.param(lambda scene: scene.requeued("2"), id="requeued by its owner"),
        pytest.param(lambda scene: scene.edit("2", state=State.PAUSED), id="suspended"),
        pytest.param(lambda scene: scene.says("2", Phase.RUNNING), id="gave up"),
        pytest.param(lambda scene: scene.says("2", Phase.ENDED), id="finished"),
        pytest.param(lambda scene: setattr(scene, "now_s", 2000), id="silent"),
    ],
)
def test_a_move_is_called_off_unless_every_job_saves(swap, mishap):
    swap.says("1", Phase.SAVED)
    mishap(swap)
    assert "stay 1" in swap.tick()
    assert not swap.ledger.moves and all(order.verb is not Verb.GO for order in swap.orders.values())


def test_a_save_of_another_run_or_move_does_not_count(swap):
    swap.says("1", Phase.SAVED, run=3)
    swap.says("2", Phase.SAVED)
    assert swap.tick() == []
    swap.says("1", Phase.SAVED, run=0, move=17)
    assert swap.tick() == []


def test_with_the_ledger_lost_a_saved_job_resumes_and_a_parked_one_is_requeued(swap):
    swap.says("1", Phase.SAVED)
    swap.says("2", Phase.PARKED)
    asked, swap.ledger = swap.orders["1"].move, Ledger()
    assert swap.tick() == ["requeue 2", "stay 1"]
    assert swap.orders["1"].move > asked


def test_an_order_that_did_not_reach_the_spool_is_sent_again(swap):
    swap.orders.pop("2")
    assert swap.tick() == ["save 2"]


@pytest.mark.parametrize("facts", [{"batch": False}, {"requeue": False}], ids=str)
def test_p2_no_report_gets_a_pinned_job_requeued(scene, facts):
    scene.add("1", WHOLE, **facts)
    assert scene.tick() == [] and not scene.seen["1"].movable
    scene.says("1", Phase.PARKED)
    assert scene.tick() == []


def test_an_admission_that_does_not_start_is_withdrawn_and_its_node_avoided(scene):
    scene.add("1")
    assert scene.tick(("1", WHOLE)) == ["admit 1"]
    scene.edit("1", gated=False, ticket=scene.update().ticket, reason="Resources")
    assert scene.tick(after_s=50) == []
    assert scene.tick(after_s=20) == ["withdraw 1"]
    scene.edit("1", gated=True)
    scene.tick()
    assert scene.seen["1"].nodes == frozenset()


@pytest.mark.parametrize(
    ("facts", "shown"),
    [({"stopped_by": "AssocMaxJobsLimit"}, "AssocMaxJobsLimit"), ({"eligible_s": 5000}, "BeginTime")],
)
def test_a_reason_that_an_edit_hides_for_a_moment_still_counts(scene, facts, shown):
    scene.add("1", reason=shown, **facts)
    scene.tick()
    scene.edit("1", reason="None", stopped_by="")
    scene.tick()
    assert not scene.seen and shown in scene.actions[0].reason
    scene.edit("1", reason="Licenses", eligible_s=900)
    scene.tick()
    assert "1" in scene.seen


@pytest.mark.parametrize(("until_s", "done"), [(None, ["shut"]), (5000, ["shut"]), (10**9, [])])
def test_the_gate_is_renewed(scene, until_s, done):
    scene.gate_until_s = until_s
    assert scene.tick() == done


@pytest.mark.parametrize(
    ("ask", "report", "smallest"),
    [
        ("any", {}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 2, **WATCHED}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20, **WATCHED}, "1g.5gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20, "pinned_because": "a trap", **WATCHED}, "3g.20gb"),
        ("any", {"peak_mib": 4000, "rate_s": 20, "peak_is_exact": True, **WATCHED}, "2g.10gb"),
        ("any", {"peak_mib": 30_000}, "7g.40gb"),
        ("10gb", {"peak_mib": 100, "rate_s": 20, **WATCHED}, "2g.10gb"),
        ("4", {}, "4g.20gb"),
        ("2g.10gb", {}, "2g.10gb"),
    ],
)
def test_the_floor_drops_only_if_failed_allocations_are_seen_and_never_below_the_request(scene, ask, report, smallest):
    scene.add("1", WHOLE, ask)
    scene.says("1", Phase.RUNNING, **report)
    scene.tick()
    assert next(it.name for it in A100.profiles if scene.seen["1"].floor.admits(A100, it)) == smallest


def test_p6_our_requeue_does_not_refill_the_budget_and_an_edit_of_the_limit_counts(scene):
    scene.add("1", WHOLE, timed=True, limit_s=6000, used_s=3000)
    scene.edit("1", ticket=replace(scene.jobs["1"].ticket, budget=Budget(6000, 1.0, 6000)))
    scene.tick()
    scene.says("1", Phase.SAVED)
    assert scene.tick() == ["go 1"]
    scene.requeued("1")
    scene.slices.clear()
    scene.tick(("1", RIGHT), after_s=1)
    assert scene.update().limit_s == 8820  # 3000 s x 7/3 x 1.25, and 30 s to restart, in whole minutes
    scene.edit("1", limit_s=6600)
    scene.tick(("1", WHOLE))
    assert scene.update().limit_s == 3660


def test_p6_any_other_requeue_gives_the_job_all_of_its_time_again(scene):
    scene.add("1", timed=True, limit_s=6000)
    scene.tick(("1", WHOLE))
    spent = structs.replace(scene.update().ticket.budget, left_s=1000, relative_speed=0.5, limit_s=2040)
    ticket = replace(scene.update().ticket, budget=spent)
    scene.edit("1", state=State.RUNNING, ticket=ticket, limit_s=2040, used_s=1500)
    scene.tick()
    scene.requeued("1")
    scene.tick(("1", WHOLE), after_s=1)
    assert scene.update().limit_s == 6000


def test_p6_a_run_that_died_on_too_small_a_slice_is_not_charged(scene):
    scene.add("1", RIGHT, ask="3", timed=True, limit_s=6000, used_s=5000)
    scene.tick()
    scene.says("1", Phase.OUT_OF_MEMORY)
    assert scene.tick() == ["go 1"]
    scene.requeued("1")
    scene.slices.clear()
    scene.tick(("1", WHOLE), after_s=1)
    assert scene.update().ticket.budget.left_s == 6000


def test_p6_a_size_that_would_break_the_partitions_limit_is_not_offered(scene):
    scene.max_time_s = {"p": 3 * 3600}
    scene.add("1", timed=True, limit_s=3600)
    scene.add("2", timed=True, limit_s=3 * 3600)
    scene.add("3", ask="5gb", timed=True, limit_s=3 * 3600)
    scene.tick()
    smallest = [next(it.compute for it in A100.profiles if job.floor.admits(A100, it)) for job in scene.snapshot.jobs]
    assert smallest == [3, 7, 1]


def test_p6_a_restart_in_place_is_refunded(swap):
    swap.edit("1", limit_s=6000, ticket=replace(swap.jobs["1"].ticket, budget=Budget(6000, 1.0, 6000)))
    swap.says("1", Phase.SAVED)
    assert "stay 1" in swap.tick(after_s=301)
    swap.says("1", Phase.RUNNING, stalled_s=331)
    assert "extend 1" in swap.tick()
    assert swap.update().limit_s == 6360


def test_p6_a_slow_save_is_refunded_while_it_lasts_and_is_not_ordered_again(scene):
    scene.add("1", WHOLE, limit_s=6000)
    scene.edit("1", ticket=replace(scene.jobs["1"].ticket, budget=Budget(6000, 1.0, 6000)))
    scene.says("1", Phase.RUNNING, stalled_s=500)
    assert scene.tick(("1", LEFT)) == ["save 1"]  # a stall that we did not cause is not refunded
    scene.says("1", Phase.SAVING, stalled_s=301)
    assert scene.tick(after_s=301) == ["stay 1"]
    for stalled_s, limit_s in ((302, 6360), (350, 6360), (361, 6420), (10**6, 9600)):
        scene.says("1", Phase.RUNNING, stalled_s=stalled_s)
        assert scene.tick() == ["extend 1"]
        scene.edit("1", ticket=scene.update().ticket, limit_s=scene.update().limit_s)
        assert scene.jobs["1"].limit_s == limit_s
        assert scene.jobs["1"].ticket.budget.left_s == 6000 + min(stalled_s, 3600)
    scene.says("1", Phase.RUNNING, save_s=400)
    assert scene.tick(after_s=10**4) == [] and not scene.seen["1"].movable


@pytest.mark.parametrize(("first", "expected"), [(WHOLE, "7g.40gb"), (None, "3g.20gb")])
def test_a_job_that_runs_out_after_a_shrink_returns_to_the_memory_that_it_had(scene, first, expected):
    small = Place("n", 0, "1g.5gb", 0)
    for place in filter(None, (first, small)):
        scene.add("1", place)
        scene.says("1", Phase.RUNNING, peak_mib=1000, rate=5.0, rate_s=1000, **WATCHED)
        scene.tick()
    assert scene.seen["1"].floor.smallest(A100).name == "1g.5gb"
    scene.says("1", Phase.OUT_OF_MEMORY, pinned_because="train.py changed", may_restart=True)
    assert scene.tick() == ["go 1"]
    assert scene.seen["1"].floor.smallest(A100).name == expected


def test_the_report_of_an_older_job_with_the_same_id_does_not_requeue_the_new_one(scene):
    scene.add("1", WHOLE)
    scene.says("1", Phase.PARKED, since=100)
    assert scene.tick() == []
    scene.says("1", Phase.PARKED, since=900)
    assert scene.tick() == ["requeue 1"]


def test_p12_a_preempted_job_is_left_to_slurm(swap):
    swap.says("1", Phase.PREEMPTED)
    assert swap.tick() == ["stay 1", "stay 2"]
    assert swap.tick() == []


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ("", True),
        ("a&b", True),
        ("a&c", False),
        ("c|b", True),
        ("[c|d]", False),
        ("c&(a|b)", False),
        ("(a&c)|b*1", True),
    ],
)
def test_constraints(constraint, expected):
    assert satisfies({"a", "b"}, constraint) is expected


def test_an_order_is_written_again_until_its_wrapper_has_read_it(swap):
    swap.says("1", Phase.SAVING)
    assert swap.tick(after_s=4) == []
    assert swap.tick(after_s=2) == ["save 2 again"]
    assert swap.tick() == []
    swap.says("2", Phase.SAVING)
    assert swap.tick(after_s=6) == []


def test_an_answer_is_written_again_while_its_wrapper_still_waits(scene):
    scene.add("1", LEFT)
    scene.says("1", Phase.SAVED)
    assert scene.tick() == ["go 1"]
    assert scene.tick(after_s=6) == ["go 1 again"]


def test_the_policy_is_not_shown_jobs_that_are_far_behind_others_like_them(scene):
    for number in range(1, 301):
        scene.add(str(number), priority=5)
    scene.add("301", priority=6)
    scene.add("302", priority=5, ask="1")
    scene.add("303", priority=5, uid=7)
    scene.tick()
    assert scene.seen.keys() == {*map(str, range(1, 209)), "301", "302", "303"}  # 200 more than the 8 free slots


def test_no_note_is_posted_while_our_last_edit_hides_slurms_reason(scene):
    scene.add("1", stopped_by="Dependency", reason="None")
    scene.tick()
    assert scene.actions == ()
    scene.edit("1", stopped_by="DependencyNeverSatisfied", reason="DependencyNeverSatisfied")
    scene.tick()
    assert "DependencyNeverSatisfied" in scene.actions[0].reason
