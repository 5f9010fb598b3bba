"""The baselines whose slices are fixed in advance: `whole` and `static`."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.model.plan import Memory, Plan
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.packing import NEVER, grid_of


@lru_cache(maxsize=256)
def cut(model: GpuModel, sizes: tuple[int, ...]) -> tuple[tuple[Profile, int], ...]:
    """The profile and start slot of each slice of the layout. With no sizes, it is the default layout."""
    sizes = sizes or ((3, 2, 2) if model.whole.compute >= 7 else (2, 1, 1))
    grid = grid_of(model)
    computes = np.array([model.profiles[size].compute for size in grid.sizes])
    total, chosen = grid.best([np.append(np.where(computes == size, 0.0, NEVER), NEVER) for size in sizes], grid.all)
    if total == NEVER:
        valid = ", ".join(str(profile.compute) for profile in model.profiles)
        problem = f"the {model.name} cannot be cut {','.join(map(str, sizes))}"
        raise MisoError(f"static_layout = {list(sizes)}: {problem}. Its sizes are {valid}.")
    places = sorted((grid.places[number] for number in chosen if number is not None), key=lambda place: place[1])
    return tuple((model.profiles[size], start) for size, start in places)


@dataclass(frozen=True)
class Static:
    """Each job takes the largest idle slice that it fits. If there is none, later jobs may start before it."""

    layout: tuple[int, ...] | None  # compute sizes; None makes each GPU a single slice
    moves_up: bool = False  # whether a job moves to a larger slice that becomes idle, as in MISO's paper

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        builder = PlanBuilder(snapshot)
        idle = [(gpu, *place) for gpu in snapshot.gpus if gpu.open for place in self._idle(builder, gpu)]
        idle.sort(key=lambda it: -it[1].compute)
        waiting = {}
        for job in builder.queue():
            found = next((it for it in idle if _can_take(builder, job, *it)), None)
            if found:
                idle.remove(found)
                builder.assign(
                    job,
                    _place(*found),
                    "this is the largest idle slice of the fixed layout"
                    if self.layout is not None
                    else "the policy gives every job a whole GPU",
                )
            elif not any(self._could_hold(job, model) for model in {gpu.model for gpu in snapshot.gpus}):
                waiting[job.id] = "no slice of the fixed layout is large enough for this job"
        if self.moves_up:
            for gpu in snapshot.gpus:
                self._move_up(builder, gpu)
        return Plan(builder.changes(), waiting)

    def _slices(self, model: GpuModel) -> tuple[tuple[Profile, int], ...]:
        return cut(model, (model.whole.compute,) if self.layout is None else self.layout)

    def _could_hold(self, job: Job, model: GpuModel) -> bool:
        return any(job.floor.admits(model, profile) for profile, _ in self._slices(model))

    def _idle(self, builder: PlanBuilder, gpu: Gpu) -> list[tuple[Profile, int]]:
        taken = builder.occupied_slots(gpu)
        return [(profile, start) for profile, start in self._slices(gpu.model) if not profile.mask(start) & taken]

    def _move_up(self, builder: PlanBuilder, gpu: Gpu) -> None:
        def size(job: Job) -> int:
            return job.place.slice_profile(gpu.model).compute if job.place else 0

        idle = sorted(self._idle(builder, gpu), key=lambda it: -it[0].compute)
        busy = sorted((job for job in builder.residents[gpu.id] if job.place and job.movable), key=size)
        for (profile, start), job in zip(idle, busy, strict=False):
            if profile.compute > size(job) and _can_take(builder, job, gpu, profile, start):
                builder.assign(job, _place(gpu, profile, start), "a larger slice on the job's GPU became idle")


def _place(gpu: Gpu, profile: Profile, start: int) -> Place:
    return Place(gpu.node, gpu.index, profile.name, start)


def _can_take(builder: PlanBuilder, job: Job, gpu: Gpu, profile: Profile, start: int) -> bool:
    fits = builder.may_use(job, gpu) and job.floor.admits(gpu.model, profile)
    return fits and not builder.exceeds_limits([(job, _place(gpu, profile, start))])
