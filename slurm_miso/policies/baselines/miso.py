"""MISO (Li et al., SoCC 2022): first come, first served, and on each GPU the layout of least mean slowdown."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Memory, Plan, Rules
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.baselines.mps_profiling import Layout, MeasuredProfiling, Profiling, TimedProfiling
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.growth import keeps_to_its_floor
from slurm_miso.policies.packing import NEVER, grid_of
from slurm_miso.policies.speed.estimator import Speeds

_TIE = 1e-9
# A full GPU is rearranged only if that cuts its mean slowdown to this fraction, since only the estimates have changed.
_REARRANGE_BELOW = 0.95


@lru_cache(maxsize=1 << 14)
def optimise(
    model: GpuModel, speeds: tuple[tuple[float, ...], ...], occupied: int = 0
) -> tuple[float, tuple[int, ...]] | None:
    """The lowest mean slowdown and each job's place, or None if they do not all fit. A speed of 0 rules a size out.

    On a tie a job gets the larger slice. The jobs' present places are ignored, as in the paper.
    """
    grid = grid_of(model)
    scores = []
    for row in speeds:
        speed = (np.maximum.accumulate(row) * (np.array(row) > 0))[grid.sizes]
        scores.append(np.divide(-1.0, speed, out=np.full(len(speed), NEVER), where=speed > 0) + _TIE * grid.sizes)
    total, chosen = grid.best([np.append(it, NEVER) for it in scores], grid.all & ~grid.compressed(occupied))
    return None if total == NEVER else (-total / len(scores), tuple(n for n in chosen if n is not None))


@dataclass(frozen=True)
class Miso:
    """With neither `profiling_s` nor `measures`, no job is profiled."""

    rules: Rules
    speeds: Speeds
    profiling_s: float = 0.0  # in the simulator: how long a GPU's jobs run together under MPS after each arrival
    measures: bool = False  # on a cluster: profile until the daemon has measured the jobs at each MPS cap

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        builder = PlanBuilder(snapshot)
        profiling = self._profiling(builder)
        profiling.advance(memory)
        waiting = self._serve_queue(builder, profiling)
        if not waiting:
            for gpu in snapshot.gpus:
                if gpu.open and not profiling.is_active(gpu):
                    self._rearrange(builder, gpu)
        return Plan(builder.changes(), waiting, profiling.wake_at_s, profiling.phases)

    def _profiling(self, builder: PlanBuilder) -> Profiling:
        def best_layout(gpu: Gpu) -> Layout | None:
            found = self.layout(builder, gpu, [])
            return found[1] if found else None

        if self.measures:
            return MeasuredProfiling(builder, self.rules, best_layout)
        return TimedProfiling(builder, self.profiling_s) if self.profiling_s else Profiling(builder)

    def _serve_queue(self, builder: PlanBuilder, profiling: Profiling) -> dict[str, str]:
        """Places jobs in order, each on the GPU with the fewest jobs. Returns the reasons of those that must wait."""
        queue = builder.queue()
        for position, job in enumerate(queue):
            suitable = [gpu for gpu in builder.snapshot.gpus if _could_ever_hold(job, gpu)]
            gpus = [gpu for gpu in suitable if gpu.open and not profiling.is_active(gpu)]
            for gpu in sorted(gpus, key=lambda gpu: len(builder.residents[gpu.id])):
                if layout := self.layout(builder, gpu, [job]):
                    if not profiling.begin_on_arrival(gpu, job, layout[1]):
                        _admit(builder, job, layout[1])
                    break
            else:
                if suitable:
                    later = (other.id for other in queue[position:])
                    behind = dict.fromkeys(
                        later, "jobs start in order, and an earlier job is still waiting for a slice"
                    )
                    return behind | {job.id: "no GPU can hold this job, even if its other jobs shrink to their floors"}
        return {}

    def layout(self, builder: PlanBuilder, gpu: Gpu, newcomers: Sequence[Job]) -> tuple[float, Layout] | None:
        """The mean slowdown and the places of the best layout of the GPU's movable jobs and the newcomers."""
        grid, residents = grid_of(gpu.model), builder.residents[gpu.id]
        jobs = [*(job for job in residents if _may_be_placed(job)), *newcomers]
        occupied = builder.occupied_slots(gpu, (job for job in residents if not _may_be_placed(job)))
        best = optimise(gpu.model, tuple(self._speeds(job, gpu.model) for job in jobs), occupied) if jobs else None
        steps = [(job, grid.place(gpu.id, number)) for job, number in zip(jobs, best[1], strict=True)] if best else []
        return (best[0], steps) if best and not builder.exceeds_limits(steps) else None

    def _speeds(self, job: Job, model: GpuModel) -> tuple[float, ...]:
        speeds = self.speeds(job, model).speeds
        if job.resizable or (self.rules.pinned_may_grow and not keeps_to_its_floor(job)):
            return speeds
        floor = next((size for size, speed in enumerate(speeds) if speed), None)
        return tuple(speed if size == floor else 0.0 for size, speed in enumerate(speeds))

    def _rearrange(self, builder: PlanBuilder, gpu: Gpu) -> None:
        layout, grid = self.layout(builder, gpu, []), grid_of(gpu.model)
        if not layout or all(builder.place_of(job) == place for job, place in layout[1]):
            return
        places = [(job, builder.place_of(job) or place) for job, place in layout[1]]
        speeds = [max(self._speeds(job, gpu.model)[: grid.sizes[grid.number(at)] + 1]) for job, at in places]
        slowdown = sum(1 / max(speed, _TIE) for speed in speeds) / len(speeds)
        has_idle = grid.fits[:, grid.all & ~grid.compressed(builder.occupied_slots(gpu))].any()
        if layout[0] < slowdown * (1 - 1e-6 if has_idle else _REARRANGE_BELOW):
            for job, place in layout[1]:
                builder.assign(job, place, "a new layout gives the GPU's jobs a lower mean slowdown")


def _admit(builder: PlanBuilder, newcomer: Job, layout: Layout) -> None:
    for job, place in layout:
        cause = "" if job is newcomer else f"job {newcomer.id} is joining the GPU, and "
        builder.assign(job, place, f"{cause}this layout gives the GPU's jobs the lowest mean slowdown")


def _may_be_placed(job: Job) -> bool:
    return job.movable or not job.place


def _could_ever_hold(job: Job, gpu: Gpu) -> bool:
    """A job that no GPU can ever hold is skipped, or it would block the queue for ever."""
    return (job.nodes is None or gpu.node in job.nodes) and bool(job.floor.smallest(gpu.model))
