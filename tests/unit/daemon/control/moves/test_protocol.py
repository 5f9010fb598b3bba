"""The steps of a move, and what happens when one of them fails."""

import pytest

from slurm_miso.model.cluster import State
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import Phase, Verb
from slurm_miso.model.ticket import Assignment
from tests.unit.daemon.control.scene import LEFT, RIGHT, WHOLE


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
    assert not swap.ledger.moves and all(instruction.verb is not Verb.GO for instruction in swap.instructions.values())


def test_a_save_of_another_run_or_move_does_not_count(swap):
    swap.says("1", Phase.SAVED, run=3)
    swap.says("2", Phase.SAVED)
    assert swap.tick() == []
    swap.says("1", Phase.SAVED, run=0, move=17)
    assert swap.tick() == []


def test_with_the_ledger_lost_a_saved_job_resumes_and_a_parked_one_is_requeued(swap):
    swap.says("1", Phase.SAVED)
    swap.says("2", Phase.PARKED)
    asked, swap.ledger = swap.instructions["1"].move, Ledger()
    assert swap.tick() == ["requeue 2", "stay 1"]
    assert swap.instructions["1"].move > asked


def test_an_instruction_that_did_not_reach_the_spool_is_sent_again(swap):
    swap.instructions.pop("2")
    assert swap.tick() == ["save 2"]


@pytest.mark.parametrize("facts", [{"batch": False}, {"requeue": False}], ids=str)
def test_p2_no_report_gets_a_pinned_job_requeued(scene, facts):
    scene.add("1", WHOLE, **facts)
    assert scene.tick() == [] and not scene.seen["1"].movable
    scene.says("1", Phase.PARKED)
    assert scene.tick() == []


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


def test_an_instruction_is_written_again_until_its_wrapper_has_read_it(swap):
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
