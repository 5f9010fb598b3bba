"""Where and when each waiting job could start, if jobs went in Slurm's order and each got its smallest size."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from slurm_miso.model.geometry import GpuId, GpuModel, Profile
from slurm_miso.model.snapshot import Floor, Gpu, Job, Snapshot
from slurm_miso.policies.queue import OfferedSizes, SlotTimeline, run_limit_s, whole_minutes_s


class _Tenant(NamedTuple):
    ends_by_s: float
    cpus: int
    ram_mib: int


def request_of(job: Job) -> tuple[object, ...]:
    """Jobs with the same request fit in the same places."""
    return job.floor, job.nodes, job.barred_gpus, job.cpus, job.ram_mib, job.quotas


class Forecast:
    def __init__(self, snapshot: Snapshot, offered: OfferedSizes) -> None:
        self._now_s, self._offered = snapshot.now_s, offered
        self._quotas = dict(snapshot.quotas)
        self._free = {name: (node.free_cpus, node.free_ram_mib) for name, node in snapshot.nodes.items()}
        self._timelines = {gpu.id: SlotTimeline(gpu.model, snapshot.now_s, gpu.blocked) for gpu in snapshot.gpus}
        self._on_node: defaultdict[str, list[_Tenant]] = defaultdict(list)
        self._taken = {gpu.id: gpu.blocked for gpu in snapshot.gpus}
        model_of = {gpu.id: gpu.model for gpu in snapshot.gpus}
        for job in snapshot.jobs:
            if job.place:
                gpu_id = job.place.gpu_id
                self._add(
                    job, gpu_id, job.place.slice_profile(model_of[gpu_id]), job.place.start, job.ends_by_s or math.inf
                )
        self.open_gpus: dict[str, list[Gpu]] = {}
        for gpu in (gpu for gpu in snapshot.gpus if gpu.open):
            self.open_gpus.setdefault(gpu.node, []).append(gpu)
        self._with_room = [gpu for gpu in snapshot.gpus if gpu.open and self._has_room(gpu)]
        self._least_share, self._slots_free_s = cache(offered.least_share), cache(self._when_slots_are_free_s)

    def smallest(self, floor: Floor, model: GpuModel) -> Profile | None:
        return self._offered.smallest(floor).get(model)

    def ends_by_s(self, job: Job) -> float:
        """The latest that the job's time limit can end, if it starts now."""
        if job.limit_s is None:
            return math.inf
        return self._now_s + whole_minutes_s(run_limit_s(job, self._least_share(job.floor)))

    def is_within_quotas(self, job: Job) -> bool:
        if not job.quotas:
            return True
        least = self._offered.least_compute(job.floor)
        return all(self._quotas.get(name, least) >= least for name in job.quotas)

    def start_now(self, job: Job) -> bool:
        """Counts the job as started, if free slots, CPUs and RAM allow that."""
        for gpu in self._with_room:
            profile = self.smallest(job.floor, gpu.model)
            cpus, ram_mib = self._free.get(gpu.node, (math.inf, math.inf))
            if not profile or job.cpus > cpus or job.ram_mib > ram_mib or not _may_use(job, gpu.node):
                continue
            if gpu.id in job.barred_gpus:
                continue
            start = next((it for it in profile.starts if not profile.mask(it) & self._taken[gpu.id]), None)
            if start is not None:
                self._add(job, gpu.id, profile, start, self.ends_by_s(job))
                if gpu.node in self._free:
                    self._free[gpu.node] = int(cpus) - job.cpus, int(ram_mib) - job.ram_mib
                self._quotas |= {it: self._quotas[it] - profile.compute for it in job.quotas if it in self._quotas}
                if not self._has_room(gpu):
                    self._with_room.remove(gpu)
                return True
        return False

    def later_starts(self, job: Job) -> Iterator[tuple[float, str]]:
        """For each node that MIG jobs keep from the job: when their limits free it, which may be infinity."""
        for node in (node for node in self.open_gpus if _may_use(job, node)):
            slots_s = self._slots_free_s(job.floor, job.barred_gpus, node)
            if slots_s is None:
                continue
            others_s = self._when_cpus_and_ram_are_free_s(job, node)
            if others_s is not None:
                yield max(slots_s, others_s), node

    def _when_slots_are_free_s(self, floor: Floor, barred: frozenset[GpuId], node: str) -> float | None:
        times_s = []
        for gpu in self.open_gpus[node]:
            profile = self.smallest(floor, gpu.model)
            if profile and gpu.id not in barred:
                earliest = self._timelines[gpu.id].earliest(profile)
                if earliest:
                    times_s.append(earliest[0])
        return min(times_s, default=None)

    def _when_cpus_and_ram_are_free_s(self, job: Job, node: str) -> float | None:
        """None if jobs without slices hold them. Slurm itself then keeps the job's turn, through a claim."""
        cpus, ram_mib = self._free.get(node, (math.inf, math.inf))
        if job.cpus <= cpus and job.ram_mib <= ram_mib:
            return self._now_s
        for tenant in sorted(self._on_node[node]):
            cpus, ram_mib = cpus + tenant.cpus, ram_mib + tenant.ram_mib
            if job.cpus <= cpus and job.ram_mib <= ram_mib:
                return tenant.ends_by_s
        return None

    def _add(self, job: Job, gpu_id: GpuId, profile: Profile, start: int, ends_by_s: float) -> None:
        self._timelines[gpu_id].hold(profile, start, ends_by_s)
        self._on_node[gpu_id[0]].append(_Tenant(ends_by_s, job.cpus, job.ram_mib))
        self._taken[gpu_id] |= profile.mask(start)

    def _has_room(self, gpu: Gpu) -> bool:
        smallest = gpu.model.profiles[0]
        return any(not smallest.mask(start) & self._taken[gpu.id] for start in smallest.starts)


def _may_use(job: Job, node: str) -> bool:
    return job.nodes is None or node in job.nodes
