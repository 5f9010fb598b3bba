"""On a pool, a job is preempted only where Slurm alone would preempt it."""

from dataclasses import replace

import pytest

from slurm_miso.model.actions import SubmitLease, Update
from slurm_miso.model.pool_listing import GpuJob
from slurm_miso.model.precedence import PartitionRank, Precedence, QosRank
from slurm_miso.policies import make_policy
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.speed.profiles import miso_curves
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import WHOLE

TIERS = {"p": PartitionRank(1, "requeue"), "mid": PartitionRank(5, "requeue"), "owner": PartitionRank(9)}


@pytest.fixture
def scene():
    scene = PoolScene()
    scene.node = replace(scene.node, partitions=frozenset(TIERS))
    scene.cluster_facts = {"precedence": Precedence("partition", TIERS)}
    return scene


def add_pinned(scene, job_id, *place, **facts):
    scene.add(job_id, *place, ask="7", limit_s=600, **facts)
    scene.edit(job_id, ticket=replace(scene.jobs[job_id].ticket, wrapped=False))
    scene.reports.pop(job_id, None)


@pytest.mark.parametrize(
    ("lease_partition", "is_other_gpu_free", "preempts"),
    [
        pytest.param("owner", False, True, id="nothing else would serve"),
        pytest.param("owner", True, False, id="a GPU can be borrowed"),
        pytest.param("p", False, False, id="its own lease will preempt that lease"),
    ],
)
def test_a_job_preempts_another_only_as_a_last_resort(scene, lease_partition, is_other_gpu_free, preempts):
    scene.gpu_jobs = () if is_other_gpu_free else (GpuJob("9", 1, is_running=True, nodes=("n",)),)
    scene.lease("7", gpu=0, partitions=(lease_partition,))
    add_pinned(scene, "1", WHOLE, compute=7, tier=1, preempt_mode="requeue")
    scene.add("2", ask="7", partitions=("owner",), tier=9)
    assert any(isinstance(it, Update) and "to preempt job 1" in it.reason for it in scene.tick()) == preempts


@pytest.mark.parametrize(("lease_partition", "barred"), [("p", {("n", 0)}), ("mid", set()), ("owner", {("n", 0)})])
def test_a_pinned_job_goes_only_under_a_lease_that_is_preempted_as_it_would_be(scene, lease_partition, barred):
    scene.lease("7", gpu=0, partitions=(lease_partition,))
    add_pinned(scene, "1", partitions=("mid",), tier=5, preempt_mode="requeue")
    scene.tick()
    assert scene.seen["1"].barred_gpus == barred


@pytest.mark.parametrize(("qos", "of_lease"), [("high", "high"), ("low", "low"), ("limited", "")])
def test_a_lease_takes_its_jobs_qos_only_for_preemption(scene, qos, of_lease):
    ranks = {"high": QosRank(frozenset({"low"})), "low": QosRank(preempt_mode="requeue"), "limited": QosRank()}
    scene.cluster_facts = {"precedence": Precedence("qos", qos=ranks)}
    scene.add("1", qos=qos)
    scene.want_leases("1")
    assert [it.scope.qos for it in scene.tick() if isinstance(it, SubmitLease)] == [of_lease]


def test_a_lease_serves_the_best_job_even_if_it_must_be_extended(scene):
    scene.config = replace(scene.config, pool={"n": [0]}, order="slurm")
    scene.node = replace(scene.node, gpus=1)
    scene.lease("7", gpu=0, partitions=("owner",))
    add_pinned(scene, "1", partitions=("owner",), tier=9, priority=100)
    add_pinned(scene, "2", partitions=("owner",), tier=9, priority=101)
    scene.edit("1", limit_s=40_000, deadline_s=10**6), scene.edit("2", limit_s=50_000)
    scene.tick()
    plan = make_policy("adaptive", scene.config.rules, Prior(miso_curves().values())).plan(scene.snapshot, {})
    assert [change.job_id for change in plan.changes] == ["2"]
