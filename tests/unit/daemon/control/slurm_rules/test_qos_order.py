"""Under preempt/qos, Slurm serves a job before those that it may preempt, whatever their priorities."""

from slurm_miso.daemon.control.slurm_rules import start_estimates
from slurm_miso.model.pool_listing import GpuJob
from slurm_miso.model.precedence import Precedence, QosRank
from slurm_miso.policies.queue import rank_and_age
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import WHOLE, Scene

RANKS = {"high": QosRank(preempts=frozenset({"low"})), "low": QosRank()}
BY_QOS = {"precedence": Precedence(preempts_by="qos", qos=RANKS)}


def test_start_estimates_follow_it():
    scene = Scene()
    scene.cluster_facts = BY_QOS
    scene.add("1", WHOLE, limit_s=600, qos="high")
    scene.add("2", ask="7", limit_s=600, priority=9, qos="low")
    scene.add("3", ask="7", limit_s=600, priority=1, qos="high")
    scene.tick()
    starts_s = start_estimates.estimate(scene.config, scene.snapshot, ())
    assert starts_s["3"] < starts_s["2"]


def test_borrowing_ranks_mig_jobs_and_whole_gpu_jobs_by_it():
    scene = PoolScene()
    scene.cluster_facts = BY_QOS
    scene.add("1", priority=9, qos="low")
    scene.gpu_jobs = (
        GpuJob("2", 1, priority=5, partitions=("p",), qos="low"),
        GpuJob("3", 1, priority=1, partitions=("p",), qos="high"),
    )
    scene.tick()
    waiting = scene.snapshot.pool.waiting
    assert [job.id for job in waiting] == ["3", "2"]
    assert [job.id for job in sorted((*scene.snapshot.jobs, *waiting), key=rank_and_age)] == ["3", "1", "2"]
