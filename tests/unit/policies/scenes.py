"""Jobs and plans in a few words."""

from slurm_miso import catalogue
from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Floor, Gpu, Job, Rate, Snapshot
from slurm_miso.policies import make_policy
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.profiles import miso_curves

A100 = catalogue.gpu_model("A100-40GB")
MODELS = [catalogue.gpu_model(name) for name in catalogue.listings()]
PRIOR = Prior(miso_curves().values())
NOW_S = 100_000.0
WHOLE, HALF = Floor(compute=7), Floor(memory_share=0.5)


def rates(*speeds):
    return tuple(
        Rate(A100.name, it.name, A100.share(it), speed) for it, speed in zip(A100.profiles, speeds, strict=True)
    )


FLAT, STEEP = rates(10, 10, 10, 10, 10), rates(1, 2, 3, 4, 7)


def waiting(name, **facts):
    return Job(name, **{"submitted_s": NOW_S, **facts})


def running(name, profile, start=0, gpu=0, **facts):
    return waiting(name, place=Place("n", gpu, profile, start), started=True, **facts)


def plan(*jobs, gpus=None, policy="adaptive", rules=None, **facts):
    snapshot = Snapshot(NOW_S, tuple(gpus or [Gpu("n", 0, A100)]), jobs, **facts)
    return make_policy(policy, rules or Rules(), PRIOR).plan(snapshot, {})


def sizes(made):
    return {change.job_id: change.place and change.place.profile[:2] for change in made.changes}
