"""Blox's scheduler. In each round it admits jobs, orders them and places them."""

import math
from collections import deque
from collections.abc import Sequence
from itertools import cycle

from slurm_miso.simulator.published.blox.stages import ORDERS, PLACERS, admission_named
from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.traces.scaling import scaling_of

_STARVED_AFTER_S = 3_600_000


class Blox(Scheduler):
    def __init__(self, order: str, placement: str, admission: str, settings: SystemSettings) -> None:
        self._settings, self._gpus = settings, settings.cluster.gpus
        self._admits, self._order = admission_named(admission), ORDERS[order]
        self._placer = PLACERS[placement](settings.cluster.gpus_per_node)
        self._assigns_spare_gpus = order == "optimus"
        self._free = list(settings.cluster.node_gpus)
        self._held: deque[GangJob] = deque()
        self._admitted: dict[GangJob, None] = {}  # in order of number, which a stable sort keeps for ties
        self._starved: set[GangJob] = set()
        self._wanted = 0

    def decision_time_s(self, at_s: float) -> float:
        return self._round_at(math.ceil(at_s / self._settings.round_s), at_s)

    def _round_at(self, number: int, not_before_s: float) -> float:
        at_s = number * self._settings.round_s
        return at_s if at_s >= not_before_s else (number + 1) * self._settings.round_s

    def arrive(self, job: GangJob) -> None:
        self._held.append(job)

    def leave(self, job: GangJob, placement: Placement) -> None:
        del self._admitted[job]
        self._starved.discard(job)
        self._wanted -= job.gpus
        self._count(placement, 1)

    def allocate(self, state: ClusterState) -> float:
        self._admit(state.now_s)
        jobs = self._ordered(state.now_s)
        self._place(state, jobs, self._with_spare_gpus(jobs) if self._assigns_spare_gpus else {})
        # If every admitted job is running, rounds can be skipped until a job arrives or ends.
        is_settled = state.running in (0, len(jobs)) and not self._assigns_spare_gpus
        return math.inf if is_settled or not jobs else self.decision_time_s(state.now_s + self._settings.round_s / 2)

    def extra_figures(self) -> tuple[int, ...]:
        return len(self._admitted), self._wanted

    def _admit(self, now_s: float) -> None:
        while self._held and self._admits(self._wanted, self._gpus):
            job = self._held.popleft()
            job.since_s = now_s
            self._admitted[job] = None
            self._wanted += job.gpus

    def _ordered(self, now_s: float) -> list[GangJob]:
        order, long_ago_s = self._order, now_s - _STARVED_AFTER_S
        if long_ago_s >= 0:
            self._starved.update([job for job in self._admitted if job.since_s <= long_ago_s and not job.placement])
        jobs = sorted(self._admitted, key=lambda job: order(job, now_s))
        return sorted(jobs, key=self._starved.__contains__, reverse=True) if self._starved else jobs

    def _with_spare_gpus(self, jobs: Sequence[GangJob]) -> dict[GangJob, int]:
        """Optimus gives spare GPUs to the jobs round-robin, up to the most that each job can use."""
        counts = {job: job.gpus for job in jobs}
        most = {
            job: max(job.gpus, len(scaling_of(job.record.workload, self._settings.scalings).speedups)) for job in jobs
        }
        spare, turns = min(self._gpus, sum(most.values())) - self._wanted, cycle(jobs)
        while spare > 0:
            if counts[job := next(turns)] < most[job]:
                counts[job] += 1
                spare -= 1
        return counts

    def _place(self, state: ClusterState, jobs: Sequence[GangJob], gpu_counts: dict[GangJob, int]) -> None:
        for job, count in gpu_counts.items():
            if job.placement and job.held != count:
                self._suspend(state, job)
        last = len(jobs) - 1
        for position, job in enumerate(jobs):
            if job.placement:
                continue
            count = gpu_counts.get(job, job.gpus)
            while not (workers := self._workers(state, count) or self._workers(state, job.gpus)):
                while last > position and not jobs[last].placement:
                    last -= 1
                if last <= position:
                    return  # Blox has no backfill, and the jobs just suspended stay suspended
                self._suspend(state, jobs[last])
            scaling = scaling_of(job.record.workload, self._settings.scalings)
            state.run(job, Placement(tuple(workers)), scaling.at(len(workers)) / scaling.at(job.gpus))
            self._count(Placement(tuple(workers)), -1)

    def _workers(self, state: ClusterState, gpus: int) -> list[int] | None:
        return self._placer(self._free, gpus) if gpus <= self._gpus - state.busy_gpus else None

    def _suspend(self, state: ClusterState, job: GangJob) -> None:
        assert job.placement
        self._count(job.placement, 1)
        state.stop(job)

    def _count(self, placement: Placement, sign: int) -> None:
        for node in placement.workers:
            self._free[node] += sign
