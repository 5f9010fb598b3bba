"""When waiting jobs are expected to start."""

from slurm_miso.daemon.control.slurm_rules import start_estimates
from slurm_miso.model.daemon_status import LeaseStatus
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import LEFT, RIGHT, WHOLE, Scene


def test_estimates_follow_the_queue_and_the_slots():
    scene = Scene()
    scene.now_s = 1199.9
    scene.add("1", LEFT, limit_s=600)
    scene.add("2", RIGHT, limit_s=1200)
    scene.add("3", ask="4", limit_s=6000, priority=9)
    scene.add("4", ask="3", priority=8)
    scene.add("5", ask="7", priority=7)
    scene.tick()
    assert start_estimates.estimate(scene.config, scene.snapshot, ()) == {"3": 1800, "4": 2400}


def test_estimates_count_the_sizes_that_the_policy_cuts():
    scene = Scene()
    scene.now_s, scene.config = 1199.9, scene.config.with_policy("whole")
    scene.add("1", WHOLE, limit_s=600)
    for job_id in "234":
        scene.add(job_id, ask="1", limit_s=3600)
    scene.tick()
    first, second, third = sorted(start_estimates.estimate(scene.config, scene.snapshot, ()).values())
    assert first == 1800 and second >= first + 3600 and third >= second + 3600


def test_slurms_plan_for_a_lease_is_the_estimate_of_its_job():
    scene = PoolScene()
    scene.add("1")
    scene.tick()
    lease = LeaseStatus("7", "waiting", None, None, 6000, None, "")
    assert start_estimates.estimate(scene.config, scene.snapshot, [lease]) == {"1": 6000}
