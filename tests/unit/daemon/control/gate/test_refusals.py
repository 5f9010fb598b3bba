"""What the daemon does with a plan that it must refuse."""

from dataclasses import replace

import pytest

from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.metrics import Metrics
from slurm_miso.model.cluster import Cluster
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import Phase
from slurm_miso.model.plan import Plan
from slurm_miso.policies import make_policy
from tests.unit.daemon.control.scene import CONFIG, LEFT, RIGHT, WHOLE, Scene
from tests.unit.policies.scenes import PRIOR


@pytest.fixture
def scene():
    return Scene()


def test_no_part_of_a_refused_plan_is_carried_out(scene):
    scene.ledger = Ledger(memory={"kept": 1})
    scene.add("1")
    scene.add("2")
    assert scene.tick(("1", LEFT), ("2", WHOLE)) == []
    assert not scene.ledger.moves and scene.ledger.memory == {"kept": 1}
    assert all("was refused" in action.reason for action in scene.actions) and len(scene.actions) == 2
    assert scene.tick(("1", LEFT), ("2", RIGHT)) == ["admit 1", "admit 2"]


def test_a_move_under_way_finishes_while_the_policy_raises(scene):
    scene.add("1", LEFT)
    assert scene.tick(("1", WHOLE)) == ["save 1"]
    scene.plan = lambda *_: 1 / 0
    scene.says("1", Phase.SAVED)
    assert scene.tick() == ["go 1"]
    scene.says("1", Phase.PARKED)
    assert scene.tick() == ["requeue 1"]
    scene.requeued("1")
    scene.slices.clear()
    assert scene.tick(after_s=1) == ["admit 1"]


def test_a_policy_gets_its_own_memory_and_never_anothers(scene):
    scene.plan = lambda _, memory: Plan(memory={"plans": memory.get("plans", 0) + 1})
    scene.tick()
    scene.tick()
    assert scene.ledger.memory == {"plans": 2}
    scene.config = scene.config.with_policy("whole")
    scene.tick()
    assert scene.ledger.memory == {"plans": 1}


@pytest.mark.parametrize("policy", ["whole", "mps"])
def test_a_limit_is_not_split_into_sizes_that_the_policy_never_cuts(scene, policy):
    scene.config, scene.quotas = scene.config.with_policy(policy), {"user": 7}
    scene.plan = make_policy(policy, scene.config.rules, PRIOR).plan
    for job_id in "12":
        scene.add(job_id, ask="3", quotas=("user",))
    assert scene.tick() == ["admit 1"]


def test_refusals_are_counted():
    metrics, decision = Metrics(), Decision(Ledger(), (), (), {}, False)
    for refusal in ("why", "", "why"):
        metrics.note(TickInput(Cluster(0, (), {}, {}, None)), Ledger(), replace(decision, refusal=refusal), CONFIG)
    assert metrics.registry.get_sample_value("slurm_miso_refused_plans_total") == 2
