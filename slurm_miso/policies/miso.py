"""MISO (Li et al., SoCC 2022): first come, first served, and on each GPU the layout of least mean slowdown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from slurm_miso.model.geometry import GpuModel, Place, gpu_key
from slurm_miso.model.plan import Memory, Plan, Rules
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.draft import Draft
from slurm_miso.policies.packing import NEVER, grid_of
from slurm_miso.speed.estimator import Speeds

_TIE = 1e-9
_WORTH_RELAYING = 0.95  # of the present slowdown, when no slice is idle and only the believed curves have changed


@lru_cache(maxsize=1 << 14)
def optimise(
    model: GpuModel, speeds: tuple[tuple[float, ...], ...], taken: int = 0
) -> tuple[float, tuple[int, ...]] | None:
    """The least mean slowdown and each job's place; None if they do not all fit. A speed of 0 does not fit.

    On a tie a job gets the larger slice. Where the jobs are now counts for nothing.
    """
    grid = grid_of(model)
    worths = []
    for row in speeds:
        speed = (np.maximum.accumulate(row) * (np.array(row) > 0))[grid.sizes]
        worths.append(np.divide(-1.0, speed, out=np.full(len(speed), NEVER), where=speed > 0) + _TIE * grid.sizes)
    total, chosen = grid.best(worths, [NEVER] * len(worths), grid.all & ~grid.compressed(taken))
    return None if total == NEVER else (-total / len(worths), tuple(n for n in chosen if n is not None))


@dataclass(frozen=True)
class Miso:
    rules: Rules
    speeds: Speeds
    profiling_s: float = 0.0  # how long a GPU's jobs run together under MPS after each arrival

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        draft = Draft(snapshot)
        phases = dict(memory.get("profiling", {}))
        for gpu in snapshot.gpus if phases else ():
            if gpu_key(gpu.id) in phases and phases[gpu_key(gpu.id)]["until_s"] <= snapshot.now_s:
                self._end_profiling(draft, gpu, phases.pop(gpu_key(gpu.id)))
        waiting = self._serve_queue(draft, phases)
        if not waiting:
            for gpu in snapshot.gpus:
                if gpu.open and gpu_key(gpu.id) not in phases:
                    self._rearrange(draft, gpu)
        wake_at_s = min((phase["until_s"] for phase in phases.values()), default=None)
        return Plan(draft.changes(), waiting, wake_at_s, {"profiling": phases} if phases else {})

    def _serve_queue(self, draft: Draft, phases: dict[str, Any]) -> dict[str, str]:
        queue = draft.queue()
        for position, job in enumerate(queue):
            able = [gpu for gpu in draft.snapshot.gpus if _could_ever_hold(job, gpu)]
            gpus = [gpu for gpu in able if gpu.open and gpu_key(gpu.id) not in phases]
            for gpu in sorted(gpus, key=lambda gpu: len(draft.residents[gpu.id])):
                if layout := self.layout(draft, gpu, [job]):
                    self._admit(draft, gpu, job, layout[1], phases)
                    break
            else:
                if able:
                    behind = dict.fromkeys((other.id for other in queue[position:]), "an earlier job waits for room")
                    return behind | {job.id: "no GPU has room for it, even with its jobs on their smallest slices"}
        return {}

    def layout(self, draft: Draft, gpu: Gpu, newcomers: Sequence[Job]) -> tuple[float, list[tuple[Job, Place]]] | None:
        grid, residents = grid_of(gpu.model), draft.residents[gpu.id]
        jobs = [*(job for job in residents if _is_free(job)), *newcomers]
        taken = draft.taken(gpu, (job for job in residents if not _is_free(job)))
        best = optimise(gpu.model, tuple(self._speeds(job, gpu.model) for job in jobs), taken) if jobs else None
        steps = [(job, grid.place(gpu.id, number)) for job, number in zip(jobs, best[1], strict=True)] if best else []
        return (best[0], steps) if best and not draft.lacks(steps) else None

    def _speeds(self, job: Job, model: GpuModel) -> tuple[float, ...]:
        speeds = self.speeds(job, model).speeds
        if job.resizable or self.rules.pinned_may_grow:
            return speeds
        floor = next((size for size, speed in enumerate(speeds) if speed), None)
        return tuple(speed * (size == floor) for size, speed in enumerate(speeds))

    def _admit(self, draft: Draft, gpu: Gpu, job: Job, steps: list[tuple[Job, Place]], phases: dict[str, Any]) -> None:
        everyone = [*draft.residents[gpu.id], job]
        can_share = all(other.resizable and _is_free(other) for other in everyone) and not gpu.blocked
        if self.profiling_s and len(everyone) > 1 and can_share:
            # The phase can begin only when the residents have restarted.
            until_s = draft.snapshot.now_s + self.profiling_s + max(other.restart_cost_s for other in everyone)
            places = {other.id: [place.profile, place.start] for other, place in steps}
            phases[gpu_key(gpu.id)] = {"until_s": until_s, "places": places}
            for other in everyone:
                draft.put(other, Place(*gpu.id, gpu.model.whole.name, 0, shared=True), f"profiling with job {job.id}")
            return
        for other, place in steps:
            why = f"to make room for job {job.id}, in " if other is not job else ""
            draft.put(other, place, f"{why}the layout that slows its GPU's jobs least")

    def _end_profiling(self, draft: Draft, gpu: Gpu, phase: dict[str, Any]) -> None:
        for job in list(draft.residents[gpu.id]):
            draft.put(job, Place(*gpu.id, *phase["places"][job.id]), "the layout that its profile calls for")

    def _rearrange(self, draft: Draft, gpu: Gpu) -> None:
        layout, grid = self.layout(draft, gpu, []), grid_of(gpu.model)
        if not layout or all(draft.place_of(job) == place for job, place in layout[1]):
            return
        places = [(job, draft.place_of(job) or place) for job, place in layout[1]]
        speeds = [max(self._speeds(job, gpu.model)[: grid.sizes[grid.number(at)] + 1]) for job, at in places]
        slowdown = sum(1 / max(speed, _TIE) for speed in speeds) / len(speeds)
        has_idle = grid.fits[:, grid.all & ~grid.compressed(draft.taken(gpu))].any()
        if layout[0] < slowdown * (1 - 1e-6 if has_idle else _WORTH_RELAYING):
            for job, place in layout[1]:
                draft.put(job, place, "another layout now slows its GPU's jobs less")


def _is_free(job: Job) -> bool:
    return job.movable or not job.place


def _could_ever_hold(job: Job, gpu: Gpu) -> bool:
    """A job that none could would block the queue for good."""
    return (job.nodes is None or gpu.node in job.nodes) and bool(job.floor.smallest(gpu.model))
