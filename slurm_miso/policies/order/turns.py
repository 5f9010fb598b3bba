"""Whose turn it is. As in Slurm's backfill, a job that cannot start yet reserves the node that it can have soonest."""

import math
from bisect import bisect_left
from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.order.forecast import Forecast, request_of
from slurm_miso.policies.order.ranking import Position, Ranking
from slurm_miso.policies.queue import OfferedSizes

MAX_BLOCKED = 200  # like Slurm's bf_max_job_test: jobs further down the queue reserve nothing


class _NodeHold(NamedTuple):
    job_id: str
    reach: Position
    nodes: frozenset[str]
    starts_s: float  # a job that it outranks may use the nodes only if it ends by then


class Turns:
    """One pass over the queue. A job in `insisting` was passed over, and no job that it outranks gets its nodes."""

    def __init__(self, snapshot: Snapshot, ranking: Ranking, offered: OfferedSizes, insisting: Collection[str]) -> None:
        self._ranking, self._all_nodes = ranking, frozenset(gpu.node for gpu in snapshot.gpus)
        self.forecast = Forecast(snapshot, offered)
        self.queue: list[Job] = []  # the waiting jobs that the policy may start, each with the nodes that it may use
        self.held_back: dict[str, str] = {}  # the other waiting jobs, and why
        self.due: set[str] = set()  # the jobs that fit in what is free now
        self._holds: list[_NodeHold] = []
        self._reaches: list[Position] = []
        self._starts_s: list[float] = []
        self._unheld = set(self.forecast.open_gpus)
        self._allowed: dict[object, tuple[frozenset[str] | None, str]] = {}
        self._blocked: dict[object, list[tuple[float, str]]] = {}  # by request: its options, the soonest last
        for job in sorted((job for job in snapshot.jobs if not job.place), key=ranking.position):
            nodes, why_not = self._nodes_for(job)
            if why_not:
                self.held_back[job.id] = why_not
                continue
            self.queue.append(job if nodes == job.nodes else replace(job, nodes=nodes))
            if job.id in insisting:
                self._hold(job, self._all_nodes if nodes is None else nodes, -math.inf)
            elif self.forecast.is_within_quotas(job):
                self._take_turn(self.queue[-1])

    def _nodes_for(self, job: Job) -> tuple[frozenset[str] | None, str]:
        count = self._holds and bisect_left(self._reaches, self._ranking.position(job))
        if not count or job.nodes == frozenset():
            return job.nodes, ""
        ends_by_s = self.forecast.ends_by_s(job)
        key = count, job.nodes, len(self._holds), bisect_left(self._starts_s, ends_by_s)
        if key not in self._allowed:
            own = self._all_nodes if job.nodes is None else job.nodes
            delayed = [it for it in self._holds[:count] if it.starts_s < ends_by_s and not it.nodes.isdisjoint(own)]
            left = own.difference(*(it.nodes for it in delayed)) if delayed else job.nodes
            is_barred = delayed and self.forecast.open_gpus.keys().isdisjoint(left or ())
            why = is_barred and f"job {delayed[0].job_id} is ahead in Slurm's order, and this job could delay it"
            self._allowed[key] = left, why or ""
        return self._allowed[key]

    def _take_turn(self, job: Job) -> None:
        request = request_of(job)
        if request not in self._blocked:
            if len(self._blocked) >= MAX_BLOCKED:
                return
            if self.forecast.start_now(job):
                self.due.add(job.id)
                return
            self._blocked[request] = sorted(self.forecast.later_starts(job), reverse=True) if self._unheld else []
        options = self._blocked[request]
        while options:
            starts_s, node = options.pop()
            if node in self._unheld:
                # Behind a job with no time limit, nothing is sure to end in time.
                self._hold(job, frozenset({node}), -math.inf if starts_s == math.inf else starts_s)
                return

    def _hold(self, job: Job, nodes: frozenset[str], starts_s: float) -> None:
        self._holds.append(_NodeHold(job.id, self._ranking.reach(job), nodes, starts_s))
        self._reaches.append(self._holds[-1].reach)
        self._starts_s = sorted([*self._starts_s, starts_s])
        self._unheld -= nodes
