"""MISO's MPS baseline: up to three jobs share a GPU, which is filled before the next is used."""

from dataclasses import dataclass

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Memory, Plan
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.builder import PlanBuilder

_JOBS_PER_GPU = 3
_SHARED = "the policy gives each job a share of a GPU under MPS"
_ALONE = "the job gets a whole GPU, because it cannot share one under MPS"


@dataclass(frozen=True)
class MpsPacking:
    respects_memory: bool = True  # the paper's version ignores memory, which is safe only in the simulator

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        builder = PlanBuilder(snapshot)
        gpus = [gpu for gpu in snapshot.gpus if not gpu.blocked]
        for job in builder.queue():
            gpus = [gpu for gpu in gpus if len(builder.residents[gpu.id]) < _JOBS_PER_GPU]
            places = (self._place(builder, job, gpu) for gpu in gpus if builder.may_use(job, gpu))
            if place := next((it for it in places if it and not builder.exceeds_limits([(job, it)])), None):
                builder.assign(job, place, _SHARED if place.shared else _ALONE)
        return Plan(builder.changes())

    def _place(self, builder: PlanBuilder, job: Job, gpu: Gpu) -> Place | None:
        model, residents, part = gpu.model, builder.residents[gpu.id], job.floor.smallest(gpu.model)
        if not part:
            return None
        if self.respects_memory and not (job.may_share and job.floor.compute * _JOBS_PER_GPU <= model.whole.compute):
            return Place.whole_gpu(gpu.id, model) if not residents and job.floor.admits(model, model.whole) else None
        cap = 100 // _JOBS_PER_GPU if model.allows_mps_caps else 100
        share, parts = Place.mps_share(gpu.id, model, cap, part.name), [part]
        if not self.respects_memory:
            return share if model.whole.holds(parts) else None
        for other in residents:
            place = builder.place_of(other)
            if not (place and place.can_share_with(share) and other.user == job.user):
                return None
            parts.append(place.billed_profile(model))
        return share if model.whole.holds(parts) else None
