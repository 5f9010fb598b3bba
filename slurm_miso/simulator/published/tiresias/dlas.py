"""Discretised least attained service: queues by service so far, the least served first.

The cost of an event depends on the jobs that it changes, not on all that wait, so replay time is linear in a trace's
length. `tests/unit/simulator/published/plain_dlas.py` has the same rules with plain lists.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.published.waiting import WaitQueue

LIMITS = (3250, 7200)


class _Queue:
    """One priority queue. The jobs that the last pass chose come first, and then the others."""

    def __init__(self) -> None:
        self.chosen: dict[GangJob, None] = {}
        self.chosen_gpus = 0
        self.others = WaitQueue()

    def remove(self, job: GangJob) -> None:
        if job in self.chosen:
            del self.chosen[job]
            self.chosen_gpus -= job.gpus
        else:
            self.others.remove(job)

    def sort(self, key: Callable[[GangJob], tuple[float, float]]) -> None:
        jobs = sorted([*self.chosen, *self.others.in_order()], key=key)
        self.chosen, self.chosen_gpus, self.others = dict.fromkeys(jobs), sum(job.gpus for job in jobs), WaitQueue()

    def greedy_pass(self, free: int) -> tuple[list[GangJob], list[GangJob]]:
        """Fits the queue into `free` GPUs.

        Returns the jobs that were taken and those that were dropped. The leading chosen jobs that still fit stay
        chosen, and are in neither list.
        """
        tail: list[GangJob] = []
        while self.chosen_gpus > free:
            tail.append(self.chosen.popitem()[0])
            self.chosen_gpus -= tail[-1].gpus
        taken, dropped = list[GangJob](), list[GangJob]()
        free -= self.chosen_gpus
        for job in reversed(tail):
            if job.gpus <= free:
                free -= job.gpus
                taken.append(job)
            else:
                dropped.append(job)
        while free and (first := self.others.first(free)):
            self.others.remove(first)
            free -= first.gpus
            taken.append(first)
        self.others.prepend(dropped)
        for job in taken:
            self.chosen[job] = None
            self.chosen_gpus += job.gpus
        return taken, dropped


@dataclass(slots=True)
class _Priority:
    level: int = 0
    ran_before_promotion_s: float = 0.0  # executed time is counted from the last promotion
    waited_s: float = 0.0  # its waiting time, as of its last start


_Entry = tuple[float, int, int, GangJob]  # a time, the job's number and version, the job


class Dlas(Scheduler):
    def __init__(
        self,
        gpus: int,
        *,
        by_gpus: bool = True,
        promotion: float = 0,
        index: Callable[[float], float] | None = None,
        exact: bool = False,
        limits: Sequence[int] = LIMITS,
    ) -> None:
        self.gpus = gpus
        self._by_gpus, self._promotion, self._index, self._exact = by_gpus, promotion, index, exact
        self._limits = limits
        self._queues = [_Queue() for _ in range(len(limits) + 1)]
        self._priorities: dict[GangJob, _Priority] = {}
        # Running jobs that can still be demoted, by level and weight. Each heap is ordered by the time at which the
        # job's executed time would have been 0.
        self._serving: defaultdict[tuple[int, int], list[_Entry]] = defaultdict(list)
        self._starving: list[_Entry] = []  # waiting jobs, by the time at which they earn promotion
        self._overdue: list[GangJob] = []  # jobs that were already due for promotion when they were stopped

    @property
    def used_gpus(self) -> int:
        return sum(queue.chosen_gpus for queue in self._queues)

    def arrive(self, job: GangJob) -> None:
        self._priorities[job] = _Priority()
        self._queues[0].others.append(job)

    def leave(self, job: GangJob, placement: Placement) -> None:
        self._queues[self._priorities.pop(job).level].remove(job)

    def allocate(self, state: ClusterState) -> float:
        now_s = state.now_s
        demoted = self._demote(now_s)
        self._promote(now_s)
        free = self.gpus
        for queue in self._queues:
            if index := self._index:
                queue.sort(lambda job: (-index(self._executed_s(job, now_s) * job.gpus), job.submit_s))
            taken, dropped = queue.greedy_pass(free)
            free -= queue.chosen_gpus
            for job in queue.chosen if index else taken:
                self._run(state, job)
            for job in dropped:
                self._stop(state, job)
        for job in demoted:
            if job not in self._queues[self._priorities[job].level].chosen:
                self._stop(state, job)
        return self._wake_s(now_s)

    def _executed_s(self, job: GangJob, now_s: float) -> float:
        return job.run_time_s(now_s) - self._priorities[job].ran_before_promotion_s

    def _demote(self, now_s: float) -> list[GangJob]:
        """A running job at or over its queue's limit goes to the tail of the next, one level for each event."""
        over = []
        for (level, weight), heap in self._serving.items():
            while _has_current_entry(heap) and (now_s - heap[0][0]) * weight >= self._limits[level]:
                over.append(heapq.heappop(heap)[3])
        for job in sorted(over, key=lambda job: job.number):
            self._move(job, self._priorities[job].level + 1)
            self._watch_service(job, now_s)
        return over

    def _promote(self, now_s: float) -> None:
        """A job that has waited K times its executed time goes to the end of the first queue, with times reset.."""
        due, self._overdue = self._overdue, []
        while _has_current_entry(self._starving) and self._starving[0][0] <= now_s:
            job = heapq.heappop(self._starving)[3]
            if not job.placement:
                due.append(job)
        for job in sorted(due, key=lambda job: job.number):
            self._move(job, 0)
            self._priorities[job] = _Priority(ran_before_promotion_s=job.ran_s)
            job.promotions += 1

    def _move(self, job: GangJob, level: int) -> None:
        priority = self._priorities[job]
        self._queues[priority.level].remove(job)
        self._queues[level].others.append(job)
        priority.level = level

    def _run(self, state: ClusterState, job: GangJob) -> None:
        if job.placement:
            return
        if self._executed_s(job, state.now_s) > 0:
            self._priorities[job].waited_s += state.now_s - job.since_s
        state.run(job)
        self._watch_service(job, state.now_s)

    def _stop(self, state: ClusterState, job: GangJob) -> None:
        if not job.placement:
            return
        state.stop(job)
        priority = self._priorities[job]
        if self._promotion and priority.level:
            delay_s = math.floor(self._executed_s(job, state.now_s) * self._promotion) - priority.waited_s
            if delay_s > 0:
                heapq.heappush(self._starving, (state.now_s + delay_s, job.number, job.version, job))
            else:
                self._overdue.append(job)

    def _watch_service(self, job: GangJob, now_s: float) -> None:
        if (level := self._priorities[job].level) < len(self._limits):
            entry = now_s - self._executed_s(job, now_s), job.number, job.version, job
            heapq.heappush(self._serving[level, job.gpus if self._by_gpus else 1], entry)

    def _wake_s(self, now_s: float) -> float:
        while _has_current_entry(self._starving) and self._starving[0][3].placement:
            heapq.heappop(self._starving)
        wake_s = self._starving[0][0] if self._starving else math.inf
        for key, heap in list(self._serving.items()):
            if not _has_current_entry(heap):
                del self._serving[key]
                continue
            limit, weight, executed_s = self._limits[key[0]], key[1], now_s - heap[0][0]
            # Tiresias subtracts seconds from GPU-seconds here, so it demotes a multi-GPU job late.
            delay_s = math.ceil(limit / weight - executed_s) if self._exact else (limit - executed_s) // weight
            wake_s = min(wake_s, now_s + max(1, delay_s))
        return wake_s


def _has_current_entry(heap: list[_Entry]) -> bool:
    """Drops leading entries whose jobs have since been stopped or have ended, and says whether any is left."""
    while heap and heap[0][2] != heap[0][3].version:
        heapq.heappop(heap)
    return bool(heap)
