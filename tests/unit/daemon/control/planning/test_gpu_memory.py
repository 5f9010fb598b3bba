"""When a job that named no size gets less than the default memory, and how it gets that back."""

from dataclasses import replace

import pytest

from slurm_miso.model.controls import Controls, Hold
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import Phase
from tests.unit.daemon.control.scene import A100, RIGHT, WHOLE, Scene

SMALL = Place("n", 0, "1g.5gb", 0)
SMALL_SHARE = Place("n", 0, WHOLE.profile, 0, shared=True, part="1g.5gb")


def measured(place, *, is_watched=True, programs=1):
    scene = Scene()
    scene.add("1", place)
    scene.edit("1", ticket=replace(scene.jobs["1"].ticket, programs=programs))
    scene.says("1", Phase.RUNNING, peak_mib=1000, peak_is_exact=True, rate_s=60, sees_failed_allocations=is_watched)
    return scene


def smallest(scene):
    scene.tick()
    return scene.seen["1"].floor.smallest(A100).name


@pytest.mark.parametrize(("programs", "expected"), [(1, "1g.5gb"), (2, "3g.20gb"), (0, "3g.20gb")])
def test_a_job_is_not_shrunk_if_its_script_has_other_work_for_the_gpu(programs, expected):
    assert smallest(measured(WHOLE, programs=programs)) == expected


@pytest.mark.parametrize(("is_watched", "expected"), [(True, "1g.5gb"), (False, "3g.20gb")])
def test_an_operator_cannot_take_the_default_memory_away(is_watched, expected):
    scene = measured(WHOLE, is_watched=is_watched)
    scene.controls = Controls(holds={"1": Hold(900, 1)})
    assert (smallest(scene), scene.instructions["1"].verb) == (expected, "save")


@pytest.mark.parametrize(("place", "is_below"), [(SMALL, True), (RIGHT, False)])
def test_the_ticket_says_whether_the_slice_is_below_the_request(place, is_below):
    scene = measured(WHOLE)
    scene.tick()
    scene.requeued("1")
    scene.slices.clear()
    assert scene.tick(("1", place), after_s=1) == ["admit 1"]
    assert scene.update().ticket.below_request == is_below


@pytest.mark.parametrize("place", [SMALL, SMALL_SHARE])
def test_after_a_failed_allocation_the_job_has_the_default_memory_for_good(place):
    scene = measured(place)
    scene.config = scene.config.with_policy("mps" if place.shared else "adaptive")
    assert smallest(scene) == "1g.5gb"
    scene.says("1", Phase.OUT_OF_MEMORY)
    assert scene.tick() == ["go 1"]
    scene.says("1", Phase.RUNNING, stage="next")
    assert smallest(scene) == "3g.20gb"


def test_a_program_that_is_starting_up_keeps_the_floor_that_it_had():
    scene = measured(SMALL)
    scene.tick()
    scene.says("1", Phase.RUNNING, can_save=False, sees_failed_allocations=False)
    assert smallest(scene) == "1g.5gb"


def test_a_job_that_an_earlier_release_shrank_is_moved_back_up():
    assert measured(SMALL, is_watched=False, programs=0).tick() == ["save 1"]
