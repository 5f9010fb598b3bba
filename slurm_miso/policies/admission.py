"""Blox's admission by load (Agarwal et al., EuroSys 2024): a policy sees a new job only when the load allows."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Memory, Plan, Policy, Rules
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.queue import rank


@dataclass(frozen=True)
class LoadAdmission:
    rules: Rules
    policy: Policy

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        models = {gpu.model for gpu in snapshot.gpus}
        load = sum(_demand(job, models) for job in snapshot.jobs if job.place or job.started)
        held = {}
        for job in sorted((job for job in snapshot.jobs if not (job.place or job.started)), key=rank):
            is_exempt = job.urgent or snapshot.now_s - job.submitted_s >= self.rules.max_wait_s
            if is_exempt or load <= self.rules.max_load * snapshot.gpu_count:
                load += _demand(job, models)
            else:
                held[job.id] = "the site holds new jobs back while the load on the GPUs is above max_load"
        made = self.policy.plan(replace(snapshot, jobs=tuple(j for j in snapshot.jobs if j.id not in held)), memory)
        if not (isinstance(made, Plan) and isinstance(made.waiting, Mapping)):
            return made  # `validate` will say what is wrong with it
        return replace(made, waiting=ChainMap(held, made.waiting))  # type: ignore[arg-type]


def _demand(job: Job, models: set[GpuModel]) -> float:
    """The fraction of a GPU that the job's smallest possible slice takes."""
    shares = (least.slots / model.whole.slots for model in models if (least := job.floor.smallest(model)))
    return min(shares, default=0.0)
