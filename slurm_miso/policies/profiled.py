"""MISO on a cluster: a GPU's jobs run together under MPS at each cap, and then on the layout that this predicts.

A cap is read when a program starts, so each is a move of its own. A job is first seen to be able to save, on a slice.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.model.geometry import Place, gpu_key
from slurm_miso.model.plan import Memory, Plan
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.draft import Draft
from slurm_miso.policies.miso import Miso
from slurm_miso.speed.predictor import CAPS, MOST_JOBS


@dataclass(frozen=True)
class Profiled:
    miso: Miso

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        draft, phases = Draft(snapshot), {}
        for gpu in snapshot.gpus:
            jobs, key = list(draft.residents[gpu.id]), gpu_key(gpu.id)
            if any(job.place and job.place.shared for job in jobs):
                phases[key] = self._go_on(draft, gpu, jobs, memory.get(key, {}))
            elif self._wants_profile(gpu, jobs) and (layout := self.miso.layout(draft, gpu, [])):
                for job, place in layout[1]:
                    shared = Place(*gpu.id, gpu.model.whole.name, 0, True, CAPS[0], place.profile)
                    draft.put(job, shared, "to be profiled, with its owner's other jobs on that GPU")
                phases[key] = {"jobs": len(jobs)}
        gpus = tuple(replace(gpu, open=False) if gpu_key(gpu.id) in phases else gpu for gpu in snapshot.gpus)
        rest = self.miso.plan(replace(snapshot, gpus=gpus), {})
        return Plan((*draft.changes(), *rest.changes), rest.waiting, memory=phases)

    def _wants_profile(self, gpu: Gpu, jobs: Sequence[Job]) -> bool:
        """An MPS server has one user. A cap would take from a job that asked for compute slices what it asked for."""
        restarts_left = self.miso.rules.max_restarts - len(CAPS) - 1
        return (
            gpu.open
            and not gpu.blocked
            and 1 < len(jobs) <= MOST_JOBS
            and len({job.user for job in jobs}) == 1
            and not all(job.profiled for job in jobs)
            and all(job.movable and job.may_share and job.restarts < restarts_left for job in jobs)
            and all(job.floor.compute == 1 and job.floor.admits(gpu.model, gpu.model.whole) for job in jobs)
        )

    def _go_on(self, draft: Draft, gpu: Gpu, jobs: Sequence[Job], phase: Memory) -> Memory:
        now_s, cap = draft.snapshot.now_s, min(job.place.cap for job in jobs if job.place)
        if phase.get("cap") != cap:
            phase = {"jobs": phase.get("jobs"), "cap": cap, "until_s": now_s + self.miso.rules.horizon_s}
        is_spoilt = cap not in CAPS or phase["jobs"] != len(jobs) or now_s > phase["until_s"]
        if not (gpu.open and all(job.movable for job in jobs) and (is_spoilt or all(job.sampled for job in jobs))):
            return phase
        if not is_spoilt and cap != CAPS[-1]:
            for job in jobs:
                next_cap = job.place and replace(job.place, cap=CAPS[CAPS.index(cap) + 1])
                draft.put(job, next_cap, "to be profiled at the next cap")
            return phase
        layout = self.miso.layout(draft, gpu, [])
        why = "its profiling was cut short" if is_spoilt else "the layout that its profile calls for"
        for job, place in layout[1] if layout else [(job, None) for job in jobs]:
            draft.put(job, place, why)
        return phase
