"""The schedules that keep one list of jobs."""

import math
from collections import Counter
from collections.abc import Callable

from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.published.tiresias.schemes import Nodes
from slurm_miso.simulator.published.waiting import WaitQueue
from slurm_miso.simulator.traces.records import TraceRecord

Rank = Callable[[GangJob, float], float]
DEMAND_SIZES = (1, 2, 4, 8, 12, 16, 24, 32)


class FirstCome(Scheduler):
    """Arrival order with no preemption. It stops at the first job that does not fit, or skips it."""

    def __init__(self, nodes: Nodes, *, skips: bool) -> None:
        self._nodes, self._skips, self._queue = nodes, skips, WaitQueue()

    def arrive(self, job: GangJob) -> None:
        self._queue.append(job)

    def leave(self, job: GangJob, placement: Placement) -> None:
        self._nodes.release(job, placement)

    def allocate(self, state: ClusterState) -> float:
        most = math.inf
        while job := self._queue.first(most):
            if placement := self._nodes.place(job):
                self._queue.remove(job)
                state.run(job, placement)
            elif self._skips:
                most = min(job.gpus - 1, self._nodes.free_gpus)
            else:
                break
        return math.inf


class Ranked(Scheduler):
    """A greedy pass from an empty cluster, lowest rank first. Ties keep the order of the last pass."""

    def __init__(self, nodes: Nodes, rank: Rank, rerank_every_s: float = math.inf) -> None:
        self._nodes, self._rank, self._rerank_every_s = nodes, rank, rerank_every_s
        self._jobs: list[GangJob] = []

    def arrive(self, job: GangJob) -> None:
        self._jobs.append(job)

    def leave(self, job: GangJob, placement: Placement) -> None:
        self._jobs.remove(job)

    def allocate(self, state: ClusterState) -> float:
        nodes, rank, now_s = self._nodes, self._rank, state.now_s
        self._jobs.sort(key=lambda job: rank(job, now_s))
        nodes.clear()
        for job in self._jobs:
            placement = nodes.place(job) if job.gpus <= nodes.free_gpus else None
            if placement is job.placement:
                continue
            if placement:
                state.run(job, placement)
            else:
                state.stop(job)
        return now_s + self._rerank_every_s if state.running else math.inf


class Demands(Scheduler):
    """No scheduling: every job runs from its submission, to show what the trace asks for."""

    def __init__(self) -> None:
        self._new: list[GangJob] = []
        self._wanted: Counter[int] = Counter()

    def can_ever_run(self, record: TraceRecord, cluster_gpus: int) -> bool:
        return True

    def arrive(self, job: GangJob) -> None:
        self._new.append(job)
        self._wanted[job.gpus] += job.gpus

    def leave(self, job: GangJob, placement: Placement) -> None:
        self._wanted[job.gpus] -= job.gpus

    def allocate(self, state: ClusterState) -> float:
        while self._new:
            state.run(self._new.pop())
        return math.inf

    def extra_figures(self) -> tuple[int, ...]:
        return tuple(self._wanted[size] for size in DEMAND_SIZES)
