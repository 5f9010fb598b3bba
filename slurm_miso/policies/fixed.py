"""The baselines whose slices are settled in advance: `whole` and `static`."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.model.plan import Memory, Plan, static_sizes
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.draft import Draft
from slurm_miso.policies.packing import NEVER, grid_of


@lru_cache(maxsize=256)
def cut(model: GpuModel, sizes: tuple[int, ...]) -> tuple[tuple[Profile, int], ...]:
    """Each slice of the layout with its start."""
    sizes = static_sizes(model, sizes)
    grid = grid_of(model)
    computes = np.array([model.profiles[size].compute for size in grid.sizes])
    total, chosen = grid.best(
        [np.where(computes == size, 0.0, NEVER) for size in sizes], [NEVER] * len(sizes), grid.all
    )
    if total == NEVER:
        valid = ", ".join(str(profile.compute) for profile in model.profiles)
        raise MisoError(f"the {model.name} cannot be cut {','.join(map(str, sizes))}. Its sizes are {valid}.")
    places = sorted((grid.places[number] for number in chosen if number is not None), key=lambda place: place[1])
    return tuple((model.profiles[size], start) for size, start in places)


@dataclass(frozen=True)
class Static:
    """A job takes the largest idle slice that it fits, and is passed over if there is none."""

    layout: tuple[int, ...] | None  # None is one slice, the whole GPU
    moves_up: bool = False  # as in MISO's paper

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        draft = Draft(snapshot)
        idle = [(gpu, *place) for gpu in snapshot.gpus if gpu.open for place in self._idle(draft, gpu)]
        idle.sort(key=lambda it: -it[1].compute)
        waiting = {}
        for job in draft.queue():
            found = next((it for it in idle if _takes(draft, job, *it)), None)
            if found:
                idle.remove(found)
                draft.put(
                    job,
                    _place(*found),
                    "the largest idle slice of the fixed layout"
                    if self.layout is not None
                    else "a whole GPU, as every job gets",
                )
            elif not any(self._could_hold(job, model) for model in {gpu.model for gpu in snapshot.gpus}):
                waiting[job.id] = "no slice of the fixed layout is large enough for it"
        for gpu in snapshot.gpus if self.moves_up else ():
            self._move_up(draft, gpu)
        return Plan(draft.changes(), waiting)

    def _slices(self, model: GpuModel) -> tuple[tuple[Profile, int], ...]:
        return cut(model, (model.whole.compute,) if self.layout is None else self.layout)

    def _could_hold(self, job: Job, model: GpuModel) -> bool:
        return any(job.floor.admits(model, profile) for profile, _ in self._slices(model))

    def _idle(self, draft: Draft, gpu: Gpu) -> list[tuple[Profile, int]]:
        taken = draft.taken(gpu)
        return [(profile, start) for profile, start in self._slices(gpu.model) if not profile.mask(start) & taken]

    def _move_up(self, draft: Draft, gpu: Gpu) -> None:
        def size(job: Job) -> int:
            profile = gpu.model.profile(job.place.profile) if job.place else None
            return profile.compute if profile else 0

        idle = sorted(self._idle(draft, gpu), key=lambda it: -it[0].compute)
        busy = sorted((job for job in draft.residents[gpu.id] if job.place and job.movable), key=size)
        for (profile, start), job in zip(idle, busy, strict=False):
            if profile.compute > size(job) and _takes(draft, job, gpu, profile, start):
                draft.put(job, _place(gpu, profile, start), "a larger slice of its GPU fell idle")


def _place(gpu: Gpu, profile: Profile, start: int) -> Place:
    return Place(gpu.node, gpu.index, profile.name, start)


def _takes(draft: Draft, job: Job, gpu: Gpu, profile: Profile, start: int) -> bool:
    fits = draft.may_use(job, gpu) and job.floor.admits(gpu.model, profile)
    return fits and not draft.lacks([(job, _place(gpu, profile, start))])
