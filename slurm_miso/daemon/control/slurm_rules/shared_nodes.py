"""The nodes on which jobs without slices compete with MIG jobs for CPUs and RAM."""

from collections import Counter
from dataclasses import replace
from functools import cached_property

from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.view import View
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State


def keep_jobs_in_place(tick: Tick, capacity: Capacity, view: View) -> View:
    """A requeue frees a job's CPUs and RAM, so no job is moved where a pending job would then take them."""
    why = "a pending job would take its CPUs or RAM during a restart"
    contested = dict.fromkeys(SharedNodes(tick, capacity).contested_jobs(), why)
    return replace(view, immovable={**contested, **view.immovable})


class SharedNodes:
    def __init__(self, tick: Tick, capacity: Capacity) -> None:
        self._tick, self._capacity, cluster = tick, capacity, tick.input.cluster
        self._nodes = [node for name, node in cluster.nodes.items() if name in tick.models_on]
        partitions = frozenset().union(*(request.partitions for request in cluster.cpu_requests))
        self.wanted = {node.name for node in self._nodes if not node.partitions.isdisjoint(partitions)}

    @cached_property
    def _running(self) -> list[tuple[SlurmJob, str]]:
        jobs = self._tick.jobs.values()
        return [
            (job, job.ticket.assignment.place.node)
            for job in jobs
            if job.state is not State.PENDING and job.ticket.assignment
        ]

    @cached_property
    def _held(self) -> tuple[Counter[str], Counter[str]]:
        """The CPUs and the RAM of each node's MIG jobs."""
        cpus, ram_mib = Counter[str](), Counter[str]()
        for job, node in self._running:
            cpus[node] += self._capacity.cpus(job)
            ram_mib[node] += job.ram_mib
        return cpus, ram_mib

    @cached_property
    def names(self) -> set[str]:
        """The nodes on which other jobs run, or wait to."""
        return self.wanted | {
            node.name for node in self._nodes if node.cpus - node.free_cpus > self._held[0][node.name]
        }

    def contested_jobs(self) -> list[str]:
        contested = {
            node.name
            for node in self._nodes
            if node.name in self.wanted
            for request in self._tick.input.cluster.cpu_requests
            if not node.partitions.isdisjoint(request.partitions)
            and (request.cpus > node.free_cpus or request.ram_mib > node.free_ram_mib)
            and request.cpus <= node.free_cpus + self._held[0][node.name]
            and request.ram_mib <= node.free_ram_mib + self._held[1][node.name]
        }
        if not contested:
            return []
        return [job.id for job, node in self._running if node in contested]
