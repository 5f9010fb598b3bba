"""What holds for a tick as a whole."""

from copy import deepcopy
from dataclasses import replace

from slurm_miso.model.messages import Phase
from slurm_miso.model.pool import LeaseChange
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import LEFT, RIGHT


def test_a_tick_leaves_the_ledger_that_it_was_given_as_it_was(swap):
    given, copy = swap.ledger, deepcopy(swap.ledger)
    swap.says("1", Phase.SAVED)
    swap.tick(after_s=301)
    assert given == copy != swap.ledger


def test_a_lease_is_extended_before_a_job_is_admitted_to_it():
    scene = PoolScene()
    scene.lease("100", gpu=0)
    scene.add("1")
    scene.lease_changes = (LeaseChange(("n", 0), 9000, "why"),)
    assert scene.kinds(("1", LEFT)) == ["EditLease", "Update"]


def test_an_open_gate_is_shut_before_any_job_is_edited(scene):
    scene.config, scene.gate_until_s = replace(scene.config, order="slurm"), None
    scene.add("1", RIGHT, compute=3)
    scene.add("2", ask="7")
    assert scene.tick() == ["shut", "queue 2"]
