"""Admissions, the gate's reservation, and the notes that squeue shows."""

import pytest

from tests.unit.daemon.control.scene import WHOLE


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


def test_no_note_is_posted_while_our_last_edit_hides_slurms_reason(scene):
    scene.add("1", stopped_by="Dependency", reason="None")
    scene.tick()
    assert scene.actions == ()
    scene.edit("1", stopped_by="DependencyNeverSatisfied", reason="DependencyNeverSatisfied")
    scene.tick()
    assert "DependencyNeverSatisfied" in scene.actions[0].reason
