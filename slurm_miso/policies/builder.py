"""Builds a plan step by step, and keeps count of the slots, CPUs, RAM and quotas that the steps so far have used."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from slurm_miso.model.geometry import GpuId, Place, Profile
from slurm_miso.model.plan import Change
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.queue import rank

Step = tuple[Job, Place | None]  # a job and its new place; None is the queue
_Resource = tuple[str, str]  # its kind, and the name of the node or quota


class PlanBuilder:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.gpus = {(gpu.node, gpu.index): gpu for gpu in snapshot.gpus}
        self.residents: defaultdict[GpuId, list[Job]] = defaultdict(list)  # each GPU's jobs, after the steps so far
        for job in snapshot.jobs:
            if job.place:
                self.residents[job.place.node, job.place.gpu].append(job)
        self._changed: dict[str, tuple[Job, Place | None, str]] = {}
        self._free: dict[_Resource, int] = {("quota", name): free for name, free in snapshot.quotas.items()}
        for name, node in snapshot.nodes.items():
            self._free["CPUs", name], self._free["RAM", name] = node.free_cpus, node.free_ram_mib

    def place_of(self, job: Job) -> Place | None:
        return self._changed[job.id][1] if job.id in self._changed else job.place

    def queue(self) -> list[Job]:
        """The jobs that have no place, in Slurm's order."""
        return sorted((job for job in self.snapshot.jobs if not self.place_of(job)), key=rank)

    def free_places(self, job: Job) -> Iterator[tuple[Gpu, Profile, Place]]:
        """Every slice that the job can be given now, without moving another job."""
        if job.place and not (job.movable and self.gpus[job.place.gpu_id].open):
            return
        for gpu in (gpu for gpu in self.snapshot.gpus if self.may_use(job, gpu)):
            occupied = self.occupied_slots(gpu, (other for other in self.residents[gpu.id] if other is not job))
            for profile in (profile for profile in gpu.model.profiles if job.floor.admits(gpu.model, profile)):
                for start in (start for start in profile.starts if not profile.mask(start) & occupied):
                    place = Place(gpu.node, gpu.index, profile.name, start)
                    if not self.exceeds_limits([(job, place)]):
                        yield gpu, profile, place

    def slots(self, place: Place) -> int:
        return place.slots(self.gpus[place.gpu_id].model)

    def occupied_slots(self, gpu: Gpu, by: Iterable[Job] | None = None) -> int:
        """The slots that are blocked, or held by these jobs (by default, all jobs on the GPU)."""
        slots = gpu.blocked
        for place in filter(None, map(self.place_of, self.residents[gpu.id] if by is None else by)):
            slots |= self.slots(place)
        return slots

    def free_on(self, node: str) -> tuple[float, float]:
        """The node's free CPUs, and its free RAM in MiB."""
        return max(0, self._free.get(("CPUs", node), math.inf)), max(0, self._free.get(("RAM", node), math.inf))

    def on_node(self, node: str) -> list[Job]:
        return [job for gpu_id in self._gpus_of[node] for job in self.residents[gpu_id]]

    @cached_property
    def _gpus_of(self) -> dict[str, list[GpuId]]:
        found = defaultdict(list)
        for gpu_id in self.gpus:
            found[gpu_id[0]].append(gpu_id)
        return found

    def may_use(self, job: Job, gpu: Gpu) -> bool:
        is_barred = bool(job.barred_gpus) and gpu.id in job.barred_gpus
        return gpu.open and not is_barred and (job.nodes is None or gpu.node in job.nodes)

    def exceeds_limits(self, steps: Sequence[Step]) -> bool:
        """Whether these steps, taken together, need more CPUs, RAM or quota than is free."""
        return bool(self._free) and any(more > max(0, self._free[key]) for key, more in self._demand(steps).items())

    def _demand(self, steps: Sequence[Step]) -> dict[_Resource, int]:
        demand: defaultdict[_Resource, int] = defaultdict(int)
        for job, target in steps:
            for sign, place in ((-1, self.place_of(job)), (1, target)):
                if place:
                    demand["CPUs", place.node] += sign * job.cpus
                    demand["RAM", place.node] += sign * job.ram_mib
                    for name in job.quotas:
                        demand["quota", name] += sign * place.billed_profile(self.gpus[place.gpu_id].model).compute
        return {key: more for key, more in demand.items() if key in self._free}

    def assign(self, job: Job, place: Place | None, reason: str) -> None:
        """Gives the job this place, or with None sends it back to the queue. It replaces the job's earlier step."""
        before = self.place_of(job)
        if place == before:
            return
        if self._free:
            for key, more in self._demand([(job, place)]).items():
                self._free[key] -= more
        if before:
            self.residents[before.gpu_id] = [other for other in self.residents[before.gpu_id] if other is not job]
        if place:
            self.residents[place.gpu_id].append(job)
        self._changed[job.id] = job, place, reason

    def moved(self) -> list[tuple[Job, Place | None, str]]:
        return [(job, place, reason) for job, place, reason in self._changed.values() if place != job.place]

    def changes(self) -> tuple[Change, ...]:
        return tuple(Change(job.id, place, reason) for job, place, reason in self.moved())
