"""Builds the evidence of a kind from watched runs."""

from functools import reduce

from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.model.history import Evidence
from slurm_miso.model.job_kind import job_kind
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.evidence import with_run
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.speed.profiles import miso_curves

A100 = catalogue.gpu_model("A100-40GB")
PRIOR = Prior(miso_curves().values())
HOUR_S = 3600.0
COMMAND = "python train.py"

_LIGHT = WatchedRun(
    job_id="",
    raw_id="",
    run=0,
    uid=1000,
    name="train",
    node="n1",
    began_s=0.0,
    ended_s=0.0,
    gpu=A100.name,
    memory_mib=40960,
    peak_mib=2000,
    use=0.05,
    samples=100,
    end=RunEnd.COMPLETED,
    limit_s=2 * HOUR_S,
    is_batch=True,
    may_requeue=True,
    script=ScriptVerdict(),
    submitted_s=0.0,
    cpus=4,
    ram_mib=8000,
    node_cpus=64,
    node_ram_mib=500_000,
    node_gpus=4,
    needs_whole_gpu="",
)


def run(number, command=COMMAND, seconds=HOUR_S, **facts):
    """One of a queue of light jobs, which run one after another."""
    began_s = number * (HOUR_S + 10)
    named = {"job_id": str(number), "raw_id": str(number), "job_kind": job_kind([command])}
    return replace(_LIGHT, **{**named, "began_s": began_s, "ended_s": began_s + seconds, **facts})


def runs(count, first=1, **facts):
    return [run(number, **facts) for number in range(first, first + count)]


def evidence_of(watched):
    return reduce(with_run, watched, Evidence())


def waiting(command=COMMAND, **facts):
    return Candidate(**{"numbers": job_kind([command]).numbers, "limit_s": 2 * HOUR_S, **facts})
