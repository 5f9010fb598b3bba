"""Starts that fail or are slow, and starts that Slurm bills wrongly."""

from dataclasses import replace

import pytest

from slurm_miso.model.cluster import State
from slurm_miso.model.messages import SliceFailure
from slurm_miso.model.ticket import Assignment
from tests.unit.daemon.control.scene import NODE, WHOLE, Scene


def test_each_failure_doubles_a_gpus_rest_although_its_job_has_left_the_queue():
    scene, rests = Scene(), []
    for number in range(3):
        scene.failures += (SliceFailure(str(number), 0, 0, "no slice"),)
        scene.tick()
        assert not scene.snapshot.gpus[0].open
        rests.append(round(scene.ledger.resting["n/0"] - scene.now_s))
        scene.tick(after_s=rests[-1] + 1)
        assert scene.snapshot.gpus[0].open
    assert rests == [60, 120, 240]
    scene.tick(after_s=3900)
    assert scene.ledger.gpu_failures["n/0"].count == 0


def test_a_start_without_a_slice_is_not_a_restart():
    scene = Scene()
    scene.add("1", WHOLE)
    scene.requeued("1")
    scene.failures = (SliceFailure("1", 0, 0, "no slice"),)
    scene.tick()
    assert (scene.jobs["1"].run, scene.seen["1"].restarts) == (1, 0)


def test_a_refused_job_is_left_out_of_the_plan_for_longer_each_time():
    scene = Scene()
    scene.add("1")
    for rest_s in 60, 120:
        scene.edit_results = {"1": "Invalid account"}
        scene.tick()
        scene.edit_results = {}
        scene.tick(after_s=rest_s - 1)
        assert not scene.seen
        scene.tick(after_s=2)
        assert scene.seen


def test_an_admission_is_not_withdrawn_while_its_node_boots():
    scene = Scene()
    scene.add("1", WHOLE)
    scene.edit("1", state=State.PENDING, gated=False)
    scene.node = replace(NODE, booting=True)
    assert scene.tick() + scene.tick(after_s=600) == []
    scene.node = NODE
    assert (scene.tick(after_s=30), scene.tick(after_s=31)) == ([], ["withdraw 1"])


@pytest.mark.parametrize("may_rebill", [True, False])
def test_a_bill_is_corrected_unless_slurm_forbids_it(may_rebill):
    scene = Scene()
    scene.add("1", WHOLE, gated=False, run=1)
    ticket = scene.jobs["1"].ticket
    scene.edit("1", ticket=replace(ticket, assignment=Assignment(1, WHOLE)))
    scene.cluster_facts = {"bills_slices": True, "may_rebill": may_rebill}
    assert scene.tick() == ["gate 1", *["rebill 1"] * may_rebill]
