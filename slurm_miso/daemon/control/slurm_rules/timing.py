"""Keeps each job to the nodes and sizes on which it can finish before its deadline and the next reservation.

Policies see the result as the job's `nodes`, `floor` and `finish_by_s`, and need to know nothing of reservations.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from slurm_miso.daemon.control.planning import budget, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.slurm_rules.calendar import Window
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.snapshot import Floor, Job
from slurm_miso.model.ticket import Budget

_UNLIMITED_S = 365 * 86400  # what Slurm assumes of a job with no time limit


class TooLate(NamedTuple):
    why: str


class _Fit(NamedTuple):
    share: float  # the least share of a GPU on which the job finishes in time; 0 if any size will do
    limit_s: float  # its time limit on the smallest such size


def budget_in(tick: Tick, job: SlurmJob, place: Place) -> Budget | None:
    """The time limit that the job gets if its next run is in this place. None if it has no limit."""
    model, left_s = tick.model_of(place), requirements.time_left_s(tick, job)
    if not model or left_s is None:
        return None
    speed = budget.relative_speed(job, tick.record(job).knowledge, model, place)
    cap_s = budget.max_time_s(job, tick.input.cluster.max_time_s)
    allowed = budget.for_run(left_s, speed, _restart_s(tick, job), cap_s)
    allowed = replace(allowed, full_s=round(budget.full_s(job)))
    available_s = closes_s(tick, job, place.node) - tick.now_s
    if job.state is State.PENDING and job.least_s and job.least_s + 60 <= available_s < allowed.limit_s:
        return replace(allowed, limit_s=60 * int(available_s // 60))  # as Slurm does for --time-min
    return allowed


def closes_s(tick: Tick, job: SlurmJob, node: str) -> float:
    """By when the job's time limit must end on the node."""
    return min(tick.calendar.window(job, node).closes_s, job.deadline_s or math.inf)


def finishes_in_time(tick: Tick, job: SlurmJob, place: Place) -> bool:
    """Whether Slurm would start the job's next run in this place now."""
    if tick.calendar.is_empty and not job.deadline_s:
        return True
    allowed = budget_in(tick, job, place)
    limit_s = allowed.limit_s if allowed else _without_limit_s(tick, job)
    return tick.now_s + limit_s <= closes_s(tick, job, place.node)


def _restart_s(tick: Tick, job: SlurmJob) -> float:
    # The node requeues a routed job itself, so the daemon has no record that the requeue was ours.
    is_our_restart = job.run and (job.ticket.routed or not budget.starts_afresh(job, tick.record(job)))
    return requirements.restart_s(tick, job) if is_our_restart or job.state is not State.PENDING else 0.0


def _without_limit_s(tick: Tick, job: SlurmJob) -> float:
    """Slurm lets a job with a deadline and no limit run until the deadline."""
    return job.least_s or (max(0.0, job.deadline_s - tick.now_s - 1) if job.deadline_s else _UNLIMITED_S)


class Timing:
    def __init__(self, tick: Tick, capacity: Capacity) -> None:
        self._tick, self._capacity = tick, capacity
        self._all_nodes = frozenset(tick.models_on)
        self._limits: dict[object, list[_Fit]] = {}
        self._unions: dict[object, frozenset[str] | None] = {}
        self._has_room: dict[frozenset[str], bool] = {}

    def limited(self, job: SlurmJob, seen: Job) -> Job | TooLate:
        """`TooLate` for a running job that must not move, and for a waiting one that fits in time nowhere."""
        tick = self._tick
        if (tick.calendar.is_empty and not job.deadline_s) or (seen.place and not seen.movable):
            return seen
        groups = tick.calendar.windows(job, self._all_nodes if seen.nodes is None else seen.nodes)
        if not (groups or seen.place):
            return seen
        sizes = self._sizes(job, seen)
        return self._limited_to(job, seen, groups, sizes) if sizes else seen

    def _limited_to(
        self, job: SlurmJob, seen: Job, groups: dict[Window, frozenset[str]], sizes: list[_Fit]
    ) -> Job | TooLate:
        tick = self._tick
        fits = {window: fit for window in groups if (fit := self._fit(job, sizes, window))}
        if seen.place:
            window = tick.calendar.window(job, seen.place.node)
            fit = self._fit(job, sizes, window)
            if not fit or not self._may_move(job, seen.place, fit):
                return TooLate("it could not finish in time after a restart")
        elif fits:
            # A job takes a larger size to fit before a reservation, if no node with more time has room for it.
            window = min(fits, key=lambda it: (not self._any_has_room(groups[it]), fits[it].share, -it.closes_s))
            fit = fits[window]
        else:
            return TooLate(self._why_too_late(job, sizes[-1].limit_s, max(groups)))
        nodes = self._union(tuple(groups[it] for it in fits if fits[it].share <= fit.share))
        floor = replace(seen.floor, sm_share=fit.share) if fit.share > seen.floor.sm_share else seen.floor
        finish_by_s = self._finish_by_s(job, window, sizes[0].limit_s)
        # Under MPS a job's limit is stretched further than its floor says.
        return replace(
            seen, nodes=nodes, floor=floor, finish_by_s=finish_by_s, may_share=seen.may_share and not finish_by_s
        )

    def _sizes(self, job: SlurmJob, seen: Job) -> list[_Fit]:
        """The job's time limit on each size that its floor admits, from the smallest share up."""
        tick = self._tick
        restart_s, cap_s = _restart_s(tick, job), budget.max_time_s(job, tick.input.cluster.max_time_s)
        key = seen.floor, seen.limit_s, seen.limit_stretches, seen.rates, restart_s, cap_s
        if key not in self._limits:
            self._limits[key] = sorted(self._limit_on_each(job, seen.floor, seen.limit_s, restart_s, cap_s))
        return self._limits[key]

    def _limit_on_each(
        self, job: SlurmJob, floor: Floor, left_s: float | None, restart_s: float, cap_s: int | None
    ) -> Iterator[_Fit]:
        for model in self._tick.models:
            for profile in (it for it in model.profiles if floor.admits(model, it)):
                speed = budget.relative_speed(
                    job, self._tick.record(job).knowledge, model, Place("", 0, profile.name, 0)
                )
                limit_s = _UNLIMITED_S if left_s is None else budget.for_run(left_s, speed, restart_s, cap_s).limit_s
                yield _Fit(model.share(profile), limit_s)

    def _fit(self, job: SlurmJob, sizes: list[_Fit], window: Window) -> _Fit | None:
        """Smaller sizes need time to spare. The largest needs only what Slurm asks of a whole-GPU job."""
        tick, largest = self._tick, sizes[-1]
        is_running = job.state is not State.PENDING
        begins_s = tick.now_s + tick.config.save_timeout_s if is_running else tick.now_s
        available_s = min(window.closes_s, job.deadline_s or math.inf) - begins_s
        least_s = _without_limit_s(tick, job) if job.limit_s is None else largest.limit_s
        if job.least_s and not is_running:
            least_s = min(least_s, job.least_s + 60)
        if least_s > available_s:
            return None
        wanted_s = min(available_s, window.ends_s - begins_s if job.ticket.timed else math.inf)
        too_slow = [it.share for it in sizes if it.limit_s > wanted_s - tick.config.start_timeout_s]
        if not too_slow or not budget.stretches(job):
            return _Fit(0.0, sizes[0].limit_s)
        return next((it for it in sizes if it.share > too_slow[-1]), largest)

    def _may_move(self, job: SlurmJob, place: Place, fit: _Fit) -> bool:
        """Slurm ends a requeued job at once if its present limit, counted afresh, passes its deadline."""
        tick, model = self._tick, self._tick.model_of(place)
        requeued_s = tick.now_s + tick.config.save_timeout_s + tick.config.start_timeout_s
        survives = not job.deadline_s or requeued_s + (job.limit_s or math.inf) <= job.deadline_s
        return survives and model is not None and model.share(place.billed_profile(model)) >= fit.share

    def _finish_by_s(self, job: SlurmJob, window: Window, longest_s: float) -> float | None:
        """A reservation counts once it is so near that an ordinary wait could make the job miss it."""
        by_s = min(window.closes_s, window.ends_s if job.ticket.timed else math.inf)
        is_near = by_s < self._tick.now_s + self._tick.config.max_wait_s + longest_s
        return min(by_s, job.deadline_s or math.inf) if is_near or job.deadline_s else None

    def _why_too_late(self, job: SlurmJob, limit_s: float, window: Window) -> str:
        if job.deadline_s and self._tick.now_s + (job.limit_s or 0) > job.deadline_s:
            return "the job cannot finish before its --deadline, even on the largest slice"
        if window.cause == job.reservation:
            return f"the reservation {window.cause} has no node that suits this job now"
        if window.closes_s <= self._tick.now_s:
            return f"the nodes that this job may use are reserved ({window.cause})"
        if job.limit_s is None:
            return f"the job has no time limit, so it would run into the reservation {window.cause}. Give it a --time"
        if not window.cause:
            return "the job cannot finish before its --deadline, on any slice that it may have"
        return f"the job's time limit of {limit_s // 60:.0f} minutes would run into the reservation {window.cause}"

    def _union(self, groups: tuple[frozenset[str], ...]) -> frozenset[str] | None:
        if groups not in self._unions:
            nodes = frozenset().union(*groups)
            self._unions[groups] = None if nodes == self._all_nodes else nodes
        return self._unions[groups]

    def _any_has_room(self, nodes: frozenset[str]) -> bool:
        if nodes not in self._has_room:
            self._has_room[nodes] = any(
                gpu.model and gpu_id[0] in nodes and self._capacity.has_free_slot(gpu_id, gpu.model)
                for gpu_id, gpu in self._tick.gpus.items()
                if self._tick.is_in_order(gpu_id)
            )
        return self._has_room[nodes]
