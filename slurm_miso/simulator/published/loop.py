"""The event loop of the whole-GPU systems. It tracks time and progress; a scheduler only starts and stops jobs."""

import heapq
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import TraceRecord

ANYWHERE = -1  # stands for the node when GPUs are only counted and not placed
_MAX_JOBS_OF_A_STREAM = 200_000


class Placement(NamedTuple):
    workers: tuple[int, ...]  # a node for each GPU
    servers: tuple[int, ...] = ()  # a node for each parameter server
    host_resources: tuple[tuple[int, int, float], ...] = ()  # node, CPUs, GB of RAM


@dataclass(slots=True, eq=False)
class GangJob:
    record: TraceRecord
    number: int  # in order of arrival
    gpus: int  # the number that the job requested
    submit_s: float
    work_s: float  # at speed 1
    placement: Placement | None = None
    speed: float = 1.0
    since_s: float = 0.0  # when it was last run or stopped; `done_s`, `ran_s` and `gpu_s` are as of then
    ready_s: float = 0.0  # when its restart ends
    done_s: float = 0.0
    ran_s: float = 0.0
    gpu_s: float = 0.0
    start_s: float = math.nan
    end_s: float = math.nan
    starts: int = 0
    preemptions: int = 0
    promotions: int = 0
    version: int = 0  # an end time that was scheduled for an earlier version is ignored

    @property
    def held(self) -> int:
        return len(self.placement.workers) if self.placement else 0

    def run_time_s(self, now_s: float) -> float:
        return self.ran_s + now_s - self.since_s if self.placement else self.ran_s

    def remaining_s(self, now_s: float) -> float:
        unrecorded_s = now_s - self.ready_s if self.placement and now_s > self.ready_s else 0.0
        return self.work_s - self.done_s - unrecorded_s * self.speed


class GangSegment(NamedTuple):
    """An interval in which one job has one placement. The job does no work before `ready_s`."""

    job: GangJob
    start_s: float
    ready_s: float
    end_s: float
    placement: Placement


class ClusterSample(NamedTuple):
    """The cluster just after an event."""

    time_s: float
    busy_gpus: int
    wanted_gpus: int
    running: int
    pending: int
    completed: int
    preemptions: int
    extra: tuple[int, ...]  # from `Scheduler.extra_figures`


@dataclass
class Log:
    jobs: list[GangJob] = field(default_factory=list)
    finished: list[GangJob] = field(default_factory=list)
    segments: list[GangSegment] = field(default_factory=list)
    samples: list[ClusterSample] = field(default_factory=list)
    plan_s: list[float] = field(default_factory=list)


class ClusterState:
    """The clock and the running jobs. A scheduler changes them through `run` and `stop`."""

    def __init__(self) -> None:
        self.now_s = 0.0
        self.busy_gpus = self.running = self.preemptions = 0
        self.log = Log()
        self._ends: list[tuple[float, int, int, GangJob]] = []

    def run(self, job: GangJob, placement: Placement | None = None, speed: float = 1.0, delay_s: float = 0.0) -> None:
        """Starts a job, or moves one that is running. With no placement its GPUs are only counted."""
        placement = placement or Placement((ANYWHERE,) * job.gpus)
        if placement == job.placement:
            return
        self._vacate(job)
        if not job.starts:
            job.start_s = self.now_s
        job.placement, job.speed, job.since_s, job.ready_s = placement, speed, self.now_s, self.now_s + delay_s
        job.starts += 1
        self.busy_gpus += job.held
        self.running += 1
        heapq.heappush(self._ends, (job.ready_s + (job.work_s - job.done_s) / speed, job.number, job.version, job))

    def stop(self, job: GangJob) -> None:
        if job.placement:
            self._vacate(job)
            job.preemptions += 1
            self.preemptions += 1

    def next_end_s(self) -> float:
        while self._ends and self._ends[0][2] != self._ends[0][3].version:
            heapq.heappop(self._ends)
        return self._ends[0][0] if self._ends else math.inf

    def remove_finished(self) -> Iterator[tuple[GangJob, Placement]]:
        while self.next_end_s() <= self.now_s:
            job = heapq.heappop(self._ends)[3]
            placement, job.end_s = job.placement, self.now_s
            assert placement
            self._vacate(job)
            self.log.finished.append(job)
            yield job, placement

    def _vacate(self, job: GangJob) -> None:
        if not job.placement:
            return
        if self.now_s > job.since_s:
            self.log.segments.append(
                GangSegment(job, job.since_s, min(job.ready_s, self.now_s), self.now_s, job.placement)
            )
        job.done_s = job.work_s - job.remaining_s(self.now_s)
        job.ran_s += self.now_s - job.since_s
        job.gpu_s += (self.now_s - job.since_s) * job.held
        self.busy_gpus -= job.held
        self.running -= 1
        job.placement, job.since_s = None, self.now_s
        job.version += 1


class Scheduler(ABC):
    def decision_time_s(self, at_s: float) -> float:
        """When the scheduler reacts to an arrival or an end at `at_s`. A round-based one waits for its next round."""
        return at_s

    def decision_time_after_end_s(self, at_s: float) -> float:
        return self.decision_time_s(at_s)

    def work_s(self, record: TraceRecord) -> float:
        return record.duration_s

    def can_ever_run(self, record: TraceRecord, cluster_gpus: int) -> bool:
        return record.gpus <= cluster_gpus

    @abstractmethod
    def arrive(self, job: GangJob) -> None: ...

    @abstractmethod
    def leave(self, job: GangJob, placement: Placement) -> None: ...

    @abstractmethod
    def allocate(self, state: ClusterState) -> float:
        """Starts and stops jobs. Returns when to be called again if no job arrives or ends, or else infinity."""

    def extra_figures(self) -> tuple[int, ...]:
        return ()


def replay(
    scheduler: Scheduler,
    records: Iterable[TraceRecord],
    tracked: range | None = None,
    on_finish: Callable[[], object] = lambda: None,
) -> Log:
    """Replays `records`, which must be in order of submission.

    With `tracked` they may be endless, because the replay stops when the jobs with those numbers have ended.
    """
    state, arrivals = ClusterState(), iter(records)
    log, record = state.log, next(arrivals, None)
    wake_s, wanted, unfinished = math.inf, 0, math.inf if tracked is None else len(tracked)
    while unfinished and (record or len(log.finished) < len(log.jobs)):
        arrival_s = scheduler.decision_time_s(record.submit_s) if record else math.inf
        end_s = state.next_end_s()
        state.now_s = now_s = min(
            arrival_s, wake_s, end_s if end_s == math.inf else scheduler.decision_time_after_end_s(end_s)
        )
        if now_s == math.inf:
            stuck = next(job for job in log.jobs if math.isnan(job.end_s))
            raise MisoError(f"job {stuck.record.id} ({stuck.gpus} GPUs) can never be placed on this cluster.")
        for job, placement in state.remove_finished():
            scheduler.leave(job, placement)
            wanted -= job.gpus
            if tracked is None or job.number in tracked:
                unfinished -= 1
                on_finish()
        while record and record.submit_s <= now_s:
            log.jobs.append(GangJob(record, len(log.jobs), record.gpus, record.submit_s, scheduler.work_s(record)))
            scheduler.arrive(log.jobs[-1])
            wanted += record.gpus
            record = next(arrivals, None)
        if tracked is not None and len(log.jobs) > tracked.stop + _MAX_JOBS_OF_A_STREAM:
            raise MisoError("the tracked jobs starve at this load. Lower it, or add GPUs.")
        began_s = time.perf_counter()
        wake_s = scheduler.allocate(state)
        log.plan_s.append(time.perf_counter() - began_s)
        done, running = len(log.finished), state.running
        pending, extra = len(log.jobs) - done - running, scheduler.extra_figures()
        log.samples.append(
            ClusterSample(now_s, state.busy_gpus, wanted, running, pending, done, state.preemptions, extra)
        )
    for job in log.jobs:
        if job.placement:
            log.segments.append(GangSegment(job, job.since_s, job.since_s, state.now_s, job.placement))
    return log
