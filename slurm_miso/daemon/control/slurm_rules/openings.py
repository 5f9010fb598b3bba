"""The places for which a waiting job could stand in Slurm's queue, or preempt other jobs."""

import math
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property, partial
from typing import NamedTuple

from slurm_miso.daemon.control.leases import preemption_rules
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.slurm_rules import timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.pool import LeaseTerm, Lender
from slurm_miso.model.precedence import EVICTING
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.queue import (
    OfferedSizes,
)
from slurm_miso.policies.registry import offered_sizes


class Prospect(IntEnum):
    """What stands between a job and a place. The best comes first."""

    NOTHING = 0
    VICTIMS = 1  # jobs that it may preempt
    CPUS = 2  # or RAM
    VICTIMS_AND_CPUS = 3
    TENANTS = 4  # jobs that must end first


class Opening(NamedTuple):
    prospect: Prospect
    cost: tuple[float, ...]  # among equal prospects, the lowest is best
    place: Place
    in_the_way: tuple[SlurmJob, ...]

    @property
    def preempts(self) -> bool:
        return self.prospect in (Prospect.VICTIMS, Prospect.VICTIMS_AND_CPUS)


class Openings:
    """Sees the GPUs as the moves under way will leave them."""

    def __init__(self, tick: Tick, capacity: Capacity, snapshot: Snapshot) -> None:
        self._tick, self._capacity = tick, capacity
        self.gpus = {gpu.id: gpu for gpu in snapshot.gpus if tick.is_in_service(gpu.id)}
        self._lenders = snapshot.pool.lenders if snapshot.pool else ()
        self._on_node: defaultdict[str, list[Gpu]] = defaultdict(list)
        for gpu in self.gpus.values():
            self._on_node[gpu.node].append(gpu)
        self.offered = OfferedSizes(tick.models, partial(offered_sizes, tick.config))
        targets = {leg.job_id: leg.target for leg in tick.legs}
        self._tenants: defaultdict[GpuId, list[tuple[SlurmJob, Place, int]]] = defaultdict(list)
        for job in tick.jobs.values():
            if place := targets.get(job.id, job.place):
                self._tenants[place.gpu_id].append((job, place, tick.slots(place)))

    @property
    def nodes(self) -> list[str]:
        return list(self._on_node)

    def tenants_on(self, node: str) -> list[SlurmJob]:
        return [job for gpu in self._on_node[node] for job, _, _ in self._tenants[gpu.id]]

    def on(self, node: str, job: SlurmJob, seen: Job) -> Iterator[Opening]:
        """One for each position of the job's smallest size."""
        whole = self._tick.input.cluster.nodes[node]
        if job.cpus > whole.cpus or 0 < whole.ram_mib < job.ram_mib:
            return
        for gpu in self._on_node[node]:
            if profile := self.offered.smallest(seen.floor).get(gpu.model):
                places = (Place(node, gpu.index, profile.name, start) for start in profile.starts)
                yield from filter(None, (self.at(place, job, seen) for place in places))

    def at(self, place: Place, job: SlurmJob, seen: Job) -> Opening | None:
        tick, gpu, slots = self._tick, self.gpus.get(place.gpu_id), self._tick.slots(place)
        if not gpu or not slots or (slots & gpu.blocked and gpu.id not in self._capacity.clearing):
            return None
        if gpu.lease and not self._fits_lease(job, seen, place, gpu.lease):
            return None
        others = tuple(other for other, _, theirs in self._tenants[gpu.id] if theirs & slots)
        is_short = self.lacks_cpus_or_ram(job, place.node, others)
        if not others:
            return Opening(Prospect.CPUS if is_short else Prospect.NOTHING, (), place, ())
        if all(self._may_preempt(job, other, place.node) for other in others):
            if self._can_borrow_instead(job, seen) or preemption_rules.will_preempt_lease(tick, job, gpu.id):
                return None
            precedence = tick.input.cluster.precedence
            cost = max(map(precedence.worth, others)), len(others), sum(other.compute for other in others)
            return Opening(Prospect.VICTIMS_AND_CPUS if is_short else Prospect.VICTIMS, cost, place, others)
        if gpu.lease:  # the job waits for a lease of its own, in Slurm's queue
            return None
        left_s = max(math.inf if other.limit_s is None else other.limit_s - other.used_s for other in others)
        return Opening(Prospect.TENANTS, (left_s,), place, others)

    def _can_borrow_instead(self, job: SlurmJob, seen: Job) -> bool:
        """Slurm preempts nothing for a job that a free GPU would serve."""
        return any(
            (seen.nodes is None or lender.node in seen.nodes)
            and lender.model in self.offered.smallest(seen.floor)
            and not self.lacks_cpus_or_ram(job, lender.node)
            for lender in self._lenders_with_idle_gpus
        )

    @cached_property
    def _lenders_with_idle_gpus(self) -> list[Lender]:
        """A GPU is idle if it is free, or if its lease has no job, as when that lease is starting or ending."""
        tick, may_borrow = self._tick, preemption_rules.has_room_for_a_lease(self._tick)
        idle_on = {
            lease.node
            for lease in tick.pool.leases.values()
            if not (gpu_id := tick.pool.leased_gpus.get(lease.id))
            or (not self._tenants[gpu_id] and tick.is_in_order(gpu_id))
        }
        return [it for it in self._lenders if it.node in idle_on or (it.free_gpus and it.lends_at_once and may_borrow)]

    def _fits_lease(self, job: SlurmJob, seen: Job, place: Place, lease: LeaseTerm) -> bool:
        if seen.resizable:
            return True
        if (lease.preemptible and not seen.preemptible) or place.gpu_id in seen.barred_gpus:
            return False
        allowed = timing.budget_in(self._tick, job, place)
        return allowed is not None and self._tick.now_s + allowed.limit_s <= lease.until_s

    def lacks_cpus_or_ram(self, job: SlurmJob, node: str, leaving: tuple[SlurmJob, ...] = ()) -> bool:
        capacity = self._capacity
        cpus = capacity.free_cpus[node] + sum(map(capacity.cpus, leaving))
        ram_mib = capacity.free_ram_mib[node] + sum(it.ram_mib for it in leaving)
        return capacity.cpus(job) > cpus or job.ram_mib > ram_mib

    def is_guarded(self, place: Place) -> bool:
        """Whether Slurm is sure not to start a job in this place while another job's slice is in the way."""
        slots, mig_type = self._tick.slots(place), self._tick.input.cluster.nodes[place.node].mig_type(place.gpu)
        return all(
            self._capacity.are_exclusive(place, theirs) and (other.waiting or other.mig_type == mig_type)
            for other, theirs, their_slots in self._tenants[place.gpu_id]
            if slots & their_slots
        )

    def _may_preempt(self, job: SlurmJob, other: SlurmJob, node: str) -> bool:
        """A suspended job keeps its GRES, so that mode frees no slice."""
        if other.state is not State.RUNNING or other.preempt_mode not in EVICTING:
            return False
        cluster = self._tick.input.cluster
        partitions = tuple(name for name in job.partitions if name in cluster.nodes[node].partitions)
        return cluster.precedence.may_preempt(partitions, job.qos, other)
