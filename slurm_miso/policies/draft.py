"""A plan in the making: where each job stands so far, and what that leaves of CPUs, RAM and quotas."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.plan import Change
from slurm_miso.model.snapshot import Gpu, Job, Snapshot

Step = tuple[Job, Place | None]
_Key = tuple[str, str]


class Draft:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.gpus = {gpu.id: gpu for gpu in snapshot.gpus}
        self.residents: defaultdict[GpuId, list[Job]] = defaultdict(list)
        for job in snapshot.jobs:
            if job.place:
                self.residents[job.place.node, job.place.gpu].append(job)
        self._changed: dict[str, tuple[Job, Place | None, str]] = {}
        self._left: dict[_Key, int] = {("quota", name): left for name, left in snapshot.quotas.items()}
        for name, node in snapshot.nodes.items():
            self._left["CPUs", name], self._left["RAM", name] = node.free_cpus, node.free_ram_mib

    def place_of(self, job: Job) -> Place | None:
        return self._changed[job.id][1] if job.id in self._changed else job.place

    def queue(self) -> list[Job]:
        """By priority, and then by first submission."""
        return sorted((job for job in self.snapshot.jobs if not self.place_of(job)), key=lambda job: -job.priority)

    def slots(self, place: Place) -> int:
        profile = self.gpus[place.gpu_id].model.profile(place.profile)
        return profile.mask(place.start) if profile else 0

    def taken(self, gpu: Gpu, by: Iterable[Job] | None = None) -> int:
        """The slots that are blocked, or held by these jobs; by default by all of the GPU's."""
        slots = gpu.blocked
        for place in filter(None, map(self.place_of, self.residents[gpu.id] if by is None else by)):
            slots |= self.slots(place)
        return slots

    def free_on(self, node: str) -> tuple[float, float]:
        """CPUs, and MiB of RAM."""
        return max(0, self._left.get(("CPUs", node), math.inf)), max(0, self._left.get(("RAM", node), math.inf))

    def on_node(self, node: str) -> list[Job]:
        return [job for gpu_id in self._gpus_of[node] for job in self.residents[gpu_id]]

    @cached_property
    def _gpus_of(self) -> dict[str, list[GpuId]]:
        found = defaultdict(list)
        for gpu_id in self.gpus:
            found[gpu_id[0]].append(gpu_id)
        return found

    def may_use(self, job: Job, gpu: Gpu) -> bool:
        return gpu.open and (job.nodes is None or gpu.node in job.nodes)

    def lacks(self, steps: Sequence[Step]) -> bool:
        """Whether these steps, taken together, would overdraw CPUs, RAM or a quota."""
        return bool(self._left) and any(more > max(0, self._left[key]) for key, more in self._demand(steps).items())

    def _demand(self, steps: Sequence[Step]) -> dict[_Key, int]:
        demand: defaultdict[_Key, int] = defaultdict(int)
        for job, target in steps:
            for sign, place in ((-1, self.place_of(job)), (1, target)):
                if place:
                    profile = self.gpus[place.gpu_id].model.profile(place.part or place.profile)
                    demand["CPUs", place.node] += sign * job.cpus
                    demand["RAM", place.node] += sign * job.ram_mib
                    for name in job.quotas:
                        demand["quota", name] += sign * (profile.compute if profile else 0)
        return {key: more for key, more in demand.items() if key in self._left}

    def put(self, job: Job, place: Place | None, reason: str) -> None:
        before = self.place_of(job)
        if place == before:
            return
        for key, more in self._demand([(job, place)]).items() if self._left else ():
            self._left[key] -= more
        if before:
            self.residents[before.gpu_id] = [other for other in self.residents[before.gpu_id] if other is not job]
        if place:
            self.residents[place.gpu_id].append(job)
        self._changed[job.id] = job, place, reason

    def moved(self) -> list[tuple[Job, Place | None, str]]:
        return [(job, place, reason) for job, place, reason in self._changed.values() if place != job.place]

    def changes(self) -> tuple[Change, ...]:
        return tuple(Change(job.id, place, reason) for job, place, reason in self.moved())
