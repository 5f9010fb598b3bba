"""MISO's MPS baseline: up to three jobs share a GPU, which is filled before the next is used."""

from dataclasses import dataclass

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Memory, Plan
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.draft import Draft

_JOBS = 3


@dataclass(frozen=True)
class Mps:
    minds_memory: bool = True  # the paper's does not, which only a simulator can afford

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        draft = Draft(snapshot)
        gpus = [gpu for gpu in snapshot.gpus if not gpu.blocked]
        for job in draft.queue():
            gpus = [gpu for gpu in gpus if len(draft.residents[gpu.id]) < _JOBS]
            places = (self._place(draft, job, gpu) for gpu in gpus if draft.may_use(job, gpu))
            if place := next((it for it in places if it and not draft.lacks([(job, it)])), None):
                draft.put(job, place, "a share of a GPU" if place.shared else "a whole GPU, since it cannot share one")
        return Plan(draft.changes())

    def _place(self, draft: Draft, job: Job, gpu: Gpu) -> Place | None:
        model, residents, part = gpu.model, draft.residents[gpu.id], job.floor.smallest(gpu.model)
        if not part:
            return None
        if self.minds_memory and not (job.may_share and job.floor.compute * _JOBS <= model.whole.compute):
            return None if residents else Place(*gpu.id, model.whole.name, 0)
        parts = [part]
        for other in residents if self.minds_memory else ():
            place = draft.place_of(other)
            theirs = model.profile(place.part) if place and other.user == job.user else None
            if not theirs:
                return None
            parts.append(theirs)
        if sum(it.slots for it in parts) > model.whole.slots or sum(it.compute for it in parts) > model.whole.compute:
            return None
        return Place(*gpu.id, model.whole.name, 0, shared=True, cap=100 // _JOBS, part=part.name)
