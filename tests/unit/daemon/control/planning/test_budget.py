"""Time limits across requeues, and refunds for moves that were called off (promise P6)."""

from dataclasses import replace

from msgspec import structs

from slurm_miso.model.cluster import State
from slurm_miso.model.messages import Phase
from slurm_miso.model.ticket import Budget
from tests.unit.daemon.control.scene import A100, LEFT, RIGHT, WHOLE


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
