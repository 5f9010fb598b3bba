"""Slurm, as first come first served with EASY backfill. Leases are ordinary jobs to it."""

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

import numpy as np

from slurm_miso.simulator.whole_site.node_use import NOTHING, NodeUse, Resources

_BACKFILL_DEPTH = 500  # Slurm's default `bf_max_job_test`, which also keeps an overloaded run linear
_FREE, _FAR_S = -math.inf, 1e18


@dataclass(eq=False, slots=True)
class Queued:
    rank: float  # lower goes first
    per_node: int
    node_count: int
    limit_s: float
    owner: object  # for the caller
    nodes: Collection[int] | None = None  # where it may run; None is anywhere
    needs: Resources = NOTHING  # on each of its nodes


Started = list[tuple[Queued, list[int]]]  # with the numbers of their GPUs


@dataclass(slots=True)
class Shadow:
    """The reservation of the first waiting job."""

    job: Queued
    at_s: float
    ready: list[int]  # for each node, the GPUs that are free by then
    extra_nodes: int  # the nodes that could hold the job then, beyond those that it needs
    spare: dict[int, Resources]  # for each such node, what is left beside the job; empty if it asks for none

    def is_needed(self, node: int, other: Queued) -> bool:
        """Whether the node could no longer hold the job if the other one were still running there."""
        if self.ready[node] < self.job.per_node:
            return False
        if node in self.spare and not self.spare[node].holds(other.needs):
            return True
        return self.ready[node] - other.per_node < self.job.per_node

    def share(self, node: int, other: Queued) -> None:
        if self.is_needed(node, other):
            self.extra_nodes -= 1
            self.ready[node] = 0
        self.ready[node] -= other.per_node
        if node in self.spare:
            self.spare[node] = self.spare[node].minus(other.needs)


class SlurmQueue:
    def __init__(self, gpus: int, per_node: int, node_use: NodeUse) -> None:
        self.per_node, self._node_use = per_node, node_use
        self.free = [list(range(first, min(first + per_node, gpus))) for first in range(0, gpus, per_node)]
        self.free_count = gpus
        self.changed_nodes = set(range(len(self.free)))  # those whose free GPUs changed; the caller clears it
        self.waiting: OrderedDict[Queued, None] = OrderedDict()
        self.leases: list[Queued] = []  # those that wait, by rank
        self._ends_s = np.full((len(self.free), per_node), math.inf)
        self._ends_s.flat[:gpus] = _FREE
        self._nodes_by_free: list[dict[int, None]] = [{} for _ in range(per_node + 1)]
        for node, free in enumerate(self.free):
            self._nodes_by_free[len(free)][node] = None
        self._shapes: Counter[tuple[int, int]] = Counter()  # of the jobs in `waiting`
        self._held_s = self._counted_to_s = 0.0
        self._gpus = gpus

    def submit(self, job: Queued) -> None:
        self.waiting[job] = None
        self._shapes[job.per_node, job.node_count] += 1

    def withdraw(self, job: Queued) -> None:
        del self.waiting[job]
        self._shapes[job.per_node, job.node_count] -= 1

    @property
    def wanted_gpus(self) -> int:
        return sum(per_node * nodes * count for (per_node, nodes), count in self._shapes.items())

    def gpu_seconds(self, now_s: float) -> float:
        """For how long GPUs have been held so far."""
        self._held_s += (self._gpus - self.free_count) * (now_s - self._counted_to_s)
        self._counted_to_s = now_s
        return self._held_s

    def set_end(self, gpu: int, end_s: float) -> None:
        self._ends_s[divmod(gpu, self.per_node)] = min(end_s, _FAR_S)

    def release(self, gpus: Iterable[int], now_s: float) -> None:
        self.gpu_seconds(now_s)
        for gpu in gpus:
            node = gpu // self.per_node
            del self._nodes_by_free[len(self.free[node])][node]
            self.free[node].append(gpu)
            self.changed_nodes.add(node)
            self._nodes_by_free[len(self.free[node])][node] = None
            self.set_end(gpu, _FREE)
            self._node_use.release(node, gpu)
            self.free_count += 1

    def nodes_that_keep_leases_waiting(self) -> set[int]:
        """The nodes that have a free GPU, and on which a waiting lease could run."""
        if not (self.leases and self.free_count):
            return set()
        with_free = set[int]().union(*self._nodes_by_free[1:])
        if any(lease.nodes is None for lease in self.leases):
            return with_free
        return {node for lease in self.leases for node in with_free.intersection(lease.nodes or ())}

    def start_what_fits(self, now_s: float) -> Started:
        started: Started = []
        if not (self.free_count and (self.waiting or self.leases)):
            return started
        queue: Iterable[Queued] = self.waiting
        if self.leases:
            queue = heapq.merge(self.leases, self.waiting, key=attrgetter("rank"))
        queue = iter(queue)
        for job in queue:
            if not self.free_count:
                break
            if not (nodes := self._find(job, lambda _: True)):
                behind: Iterable[Queued] = islice(queue, _BACKFILL_DEPTH)
                if not self._has_room_for_a_waiting_job():  # which spares an overloaded run most walks of the queue
                    tried = {job, *(it for it, _ in started)}
                    behind = [lease for lease in self.leases if lease not in tried]
                self._backfill(job, behind, now_s, started)
                break
            started.append((job, self._take(job, nodes, now_s)))
        for job, _ in started:
            if job in self.waiting:
                self.withdraw(job)
            else:
                self.leases.remove(job)
        return started

    def _has_room_for_a_waiting_job(self) -> bool:
        shapes = (shape for shape, count in self._shapes.items() if count)
        return any(sum(map(len, self._nodes_by_free[per_node:])) >= nodes for per_node, nodes in shapes)

    def _backfill(self, first: Queued, behind: Iterable[Queued], now_s: float, started: Started) -> None:
        if not behind:
            return
        shadow = self._reservation(first)
        window_s = min(shadow.at_s - now_s, _FAR_S)  # a job with no limit never ends in time
        hopeless: set[tuple[int, int, bool, Resources]] = set()
        for job in behind:
            if job.per_node * job.node_count > self.free_count:
                continue
            is_short = job.limit_s <= window_s
            if (job.per_node, job.node_count, is_short, job.needs) in hopeless:
                continue
            nodes = self._find(job, lambda _: True) if is_short else self._find_beside(job, shadow)
            if nodes:
                started.append((job, self._take(job, nodes, now_s)))
                if not self.free_count:
                    return
            elif job.nodes is None:
                hopeless.add((job.per_node, job.node_count, is_short, job.needs))

    def _reservation(self, job: Queued) -> Shadow:
        ends_s = self._ends_s
        if job.nodes is not None:
            ends_s = np.where(np.isin(np.arange(len(ends_s)), list(job.nodes))[:, None], ends_s, math.inf)
        nodes_s = np.sort(ends_s, axis=1)[:, job.per_node - 1]
        if job.needs != NOTHING:
            needs_s = [min(self._node_use.ready_s(node, job.needs), _FAR_S) for node in range(len(nodes_s))]
            nodes_s = np.maximum(nodes_s, needs_s)
        at_s = float(np.partition(nodes_s, job.node_count - 1)[job.node_count - 1])
        ready = np.where(nodes_s <= at_s, (ends_s <= at_s).sum(axis=1), 0).tolist()
        suiting = np.flatnonzero(nodes_s <= at_s).tolist()
        spare = {}
        if job.needs != NOTHING:
            spare = {node: self._node_use.free_by(node, at_s).minus(job.needs) for node in suiting}
        return Shadow(job, at_s, ready, len(suiting) - job.node_count, spare)

    def _find(self, job: Queued, accepts: Callable[[int], bool]) -> list[int]:
        """The fullest nodes that have room, so that whole nodes stay free."""
        found, free = [], self._node_use.free
        for nodes in self._nodes_by_free[job.per_node :]:
            for node in nodes:
                if (job.nodes is None or node in job.nodes) and free[node].holds(job.needs) and accepts(node):
                    found.append(node)
                    if len(found) == job.node_count:
                        return found
        return []

    def _find_beside(self, job: Queued, shadow: Shadow) -> list[int]:
        """Nodes on which the job can run past the reservation without delaying it."""
        extra = shadow.extra_nodes

        def accepts(node: int) -> bool:
            nonlocal extra
            if not shadow.is_needed(node, job):
                return True
            extra -= 1
            return extra >= 0

        nodes = self._find(job, accepts)
        for node in nodes:
            shadow.share(node, job)
        return nodes

    def _take(self, job: Queued, nodes: Sequence[int], now_s: float) -> list[int]:
        self.gpu_seconds(now_s)
        self.changed_nodes.update(nodes)
        gpus = []
        for node in nodes:
            free = self.free[node]
            del self._nodes_by_free[len(free)][node]
            free.sort()
            self._node_use.hold(node, free[0], job.needs, now_s + job.limit_s)
            gpus += free[: job.per_node]
            del free[: job.per_node]
            self._nodes_by_free[len(free)][node] = None
        for gpu in gpus:
            self.set_end(gpu, now_s + job.limit_s)
        self.free_count -= len(gpus)
        return gpus
