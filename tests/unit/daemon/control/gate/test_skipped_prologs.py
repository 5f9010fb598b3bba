"""When a requeued job is admitted again, on a site whose Prolog slurmd could skip."""

import pytest

from slurm_miso.model.messages import Phase
from slurm_miso.slurm.listings import withdraws_starts_without_prolog
from tests.unit.daemon.control.scene import LEFT, RIGHT, Scene


@pytest.mark.parametrize(
    ("release", "prolog", "flags", "expected"),
    [
        ("22.05.8", "/etc/slurm/prolog", "Alloc,Contain", True),
        ("23.02.7", "/etc/slurm-miso/hooks/joined_prolog", "Alloc", True),
        ("23.11.1", "/etc/slurm/prolog", "Alloc", False),
        ("22.05.8", "/etc/slurm/prolog", "(null)", False),
        ("22.05.8", "(null)", "Alloc", False),
        ("22.05.8", "/etc/slurm-miso/hooks/prolog", "Alloc", False),
    ],
)
def test_only_some_sites_wait(release, prolog, flags, expected):
    settings = {"SLURM_VERSION": release, "Prolog": prolog, "PrologFlags": flags}
    assert withdraws_starts_without_prolog(settings) == expected


def requeued(*, by_us):
    scene = Scene()
    scene.cluster_facts = {"withdraws_starts_without_prolog": True}
    for job_id, place in (("1", LEFT), ("2", RIGHT)):
        scene.add(job_id, place)
        scene.says(job_id, Phase.SAVED if by_us else Phase.RUNNING)
    scene.tick()
    scene.requeued("1")
    scene.requeued("2")
    scene.slices.clear()
    return scene


def test_resized_jobs_restart_one_at_a_time_on_a_quiet_node():
    scene = requeued(by_us=True)
    assert scene.tick(("1", LEFT), ("2", RIGHT), after_s=1) == []
    assert scene.tick(after_s=2) == ["admit 1"]


@pytest.mark.parametrize(("by_us", "run"), [(False, 1), (True, 4)])
def test_other_restarts_wait_until_slurmd_has_forgotten_the_job(by_us, run):
    scene = requeued(by_us=by_us)
    scene.edit("1", run=run)
    assert scene.tick(("1", LEFT), after_s=100) == []
    assert scene.tick(after_s=30) == ["admit 1"]
