"""Schedules are those of release 0.1.0, but where pinned jobs may grow. Replace a digest only to change a policy."""

import hashlib

import pytest

from slurm_miso import catalogue
from slurm_miso.model.plan import Rules
from slurm_miso.simulator.experiment import Setup, simulate
from slurm_miso.simulator.outputs import write_outputs
from slurm_miso.simulator.traces.generator import generate

SETUPS = {
    "plain": {},
    "pinned": {"pinned_share": 0.5, "default_memory_share": 0.5, "rules": Rules(pinned_may_grow=False)},
    "growing": {"pinned_share": 0.5},
    "capped": {"pinned_share": 0.3, "rules": Rules(pinned_may_grow=True, max_restarts=1, max_load=0.6)},
    "overdue": {"pinned_share": 0.3, "rules": Rules(pinned_may_grow=False, order="fifo", max_wait_s=200)},
    "urgent": {
        "urgent_share": 0.2,
        "history": True,
        "rules": Rules(pinned_may_grow=False, order="las", kept_sizes=(3,), max_wait_s=600),
    },
}
DIGESTS = {
    ("adaptive", "plain"): "56ec54157caa8147",
    ("adaptive", "pinned"): "95a6aa072e91f77f",
    ("miso", "plain"): "0ff7c720d87f6c9c",
    ("miso", "pinned"): "7557f9feda75e02d",
    ("oracle", "plain"): "fc5f892a16c31aad",
    ("oracle", "pinned"): "20dda8e1e0df8523",
    ("mps", "plain"): "1d3910a832bac28c",
    ("mps", "pinned"): "1d3910a832bac28c",
    ("static", "plain"): "e064bc34f86e1fc8",
    ("static", "pinned"): "e064bc34f86e1fc8",
    ("static-up", "plain"): "db6e8592454e2f67",
    ("static-up", "pinned"): "f027824c3af7c14a",
    ("whole", "plain"): "ad89d04286b019f2",
    ("whole", "pinned"): "ad89d04286b019f2",
    ("adaptive", "capped"): "0748a6572a66c314",
    ("adaptive", "growing"): "0dd78ab02373b235",
    ("adaptive", "overdue"): "5f0a00aad1664fdc",
    ("adaptive", "urgent"): "4c91f4ab00507776",
    ("miso", "capped"): "b46da5899f213855",
}


def digest(policy, name, directory):
    setup, jobs = Setup(catalogue.gpu_model("A100-40GB"), 3, **SETUPS[name]), generate(30, 70, seed=5)
    write_outputs(directory, setup, jobs, simulate(setup, policy, jobs))
    return hashlib.sha256((directory / "segments.csv").read_bytes()).hexdigest()[:16]


@pytest.mark.parametrize(("policy", "name"), DIGESTS)
def test_the_schedule_is_unchanged(policy, name, tmp_path):
    assert digest(policy, name, tmp_path) == DIGESTS[policy, name]
