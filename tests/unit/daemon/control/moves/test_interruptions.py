"""How a requeue that slurm-miso did not ask for is explained."""

from dataclasses import replace

import pytest

from slurm_miso.cli.status.explain import _with_runs
from slurm_miso.model.daemon_status import Event
from slurm_miso.model.endings import Ending
from slurm_miso.model.messages import Phase
from tests.unit.daemon.control.scene import LEFT, RIGHT, Scene


@pytest.mark.parametrize(
    ("mode", "node", "expected"),
    [("", "down", "its node, n, failed"), ("requeue", "mixed", "it was preempted"), ("", "mixed", "scontrol requeue")],
)
def test_a_requeue_by_slurm_is_logged_once_with_its_cause(mode, node, expected):
    scene = Scene()
    scene.add("1", LEFT, preempt_mode=mode)
    scene.tick()
    scene.requeued("1")
    scene.node = replace(scene.node, state=node)
    scene.tick()
    assert [expected in text for text in scene.events] == [True]
    scene.tick()
    assert scene.events == []


def test_our_own_requeue_is_not_logged_as_slurms():
    scene = Scene()
    scene.add("1", LEFT)
    scene.tick(("1", RIGHT))
    scene.says("1", Phase.SAVED)
    scene.tick()
    scene.requeued("1")
    scene.tick()
    assert scene.events == []


def test_slurmdbds_record_replaces_the_daemons_guess():
    logged = Event(10, "Started"), Event(101, "Slurm requeued the job: most likely"), Event(150, "Resumed")
    runs = Ending("1", "PREEMPTED", 100), Ending("1", "NODE_FAIL", 300, node="n"), Ending("1", "TIMEOUT", 900)
    assert [event.text for event in _with_runs(logged, runs, has_ended=True)] == [
        "Started",
        "Slurm requeued the job: it was preempted (PREEMPTED)",
        "Resumed",
        "Slurm requeued the job: its node, n, failed (NODE_FAIL)",
        "The job ended: it reached its time limit (TIMEOUT)",
    ]
