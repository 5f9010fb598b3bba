"""The event loop for MIG policies. Only it knows each job's true speed and length; a policy sees a snapshot."""

import heapq
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel, Place
from slurm_miso.model.plan import Change, Memory, Plan, Policy
from slurm_miso.model.snapshot import LENGTHS_KEPT, Floor, Gpu, Job, Rate, Snapshot
from slurm_miso.policies.queue import run_limit_s
from slurm_miso.policies.speed import similar_jobs
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.policies.validation import PlanRefused, call_policy, validate
from slurm_miso.simulator.traces.jobs import TraceJob

NODE = "sim"
_EPSILON = 1e-7
_SHOWN_BEYOND_FREE_SLICES = 200  # as in the daemon, the policy sees only the front of a long queue
_MAX_IDLE_PLANS = 100_000  # ends a run whose policy keeps asking to be woken, with no job running or yet to arrive
# Under load, events that come close together share a plan. The gap between plans is a small share of the mean job's
# length. Minor news, such as a measured rate or the end of a restart, seldom changes a plan, and waits several gaps.
PLAN_GAP_SHARE, _MAX_PLAN_GAP_S, GAPS_FOR_MINOR_NEWS = 0.004, 60.0, 5


def plan_gap_s(durations_s: Iterable[float]) -> float:
    return min(PLAN_GAP_SHARE * fmean(durations_s), _MAX_PLAN_GAP_S)


class Segment(NamedTuple):
    """An interval in which one job runs in one place at one speed."""

    job_id: str
    start_s: float
    end_s: float
    place: Place
    is_restart: bool
    speed: float
    has_failed: bool = False  # the slice did not hold the job, so this work is lost


@dataclass(frozen=True)
class EngineSettings:
    model: GpuModel
    gpus: int
    curves: Mapping[str, Curve]
    restart_cost_s: float = 30.0
    first_start_s: float = 0.0
    measure_s: float | None = 10.0  # None for a policy that does not look at rates
    totals: bool = True  # whether jobs report their total number of batches
    moves_while_restarting: bool = False  # MISO allows this, but a real job cannot save until it has started
    pinned: frozenset[str] = frozenset()
    measurement_noise: Callable[[], float] = lambda: 1.0  # multiplies each measured rate
    history: bool = False  # whether a job's rates and length are known to later jobs of its workload
    pinned_share_of_gpu: float = 0.0  # a pinned job's minimum memory, because its peak is not measured
    urgent: frozenset[str] = frozenset()
    max_restarts: float = math.inf  # a job that has restarted this often is no longer movable
    allows_mps: bool = True
    checks_mps_memory: bool = False
    limits_s: Mapping[str, float] = field(default_factory=dict)  # each job's --time, on a whole GPU


@dataclass
class SimulationResult:
    segments: list[Segment] = field(default_factory=list)
    restarts: dict[str, int] = field(default_factory=dict)
    plan_s: list[float] = field(default_factory=list)
    urgent: frozenset[str] = frozenset()


@dataclass(slots=True)
class JobState:
    job: TraceJob
    curve: Curve
    floor: Floor
    place: Place | None = None
    speed: float = 0.0
    since_s: float = 0.0  # `work_s` and `worked_s` are as of this time
    ready_s: float = 0.0  # when its restart ends
    work_s: float = 0.0
    worked_s: float = 0.0
    served_s: float = 0.0
    share: float = 0.0
    starts: int = 0
    rates: tuple[Rate, ...] = ()
    version: int = 0  # events that were scheduled for an earlier version are ignored
    view: Job | None = None  # as the policy last saw it; None once more than its progress has changed
    viewed_s: float = 0.0
    ends_by_s: float | None = None
    cpus: int = 0
    ram_mib: int = 0


class Engine:
    def __init__(self, settings: EngineSettings, policy: Policy) -> None:
        self._settings, self._policy = settings, policy
        self._gpus = tuple(Gpu(NODE, index, settings.model) for index in range(settings.gpus))
        self._active: dict[str, JobState] = {}
        self._unseen: deque[JobState] = deque()
        self._mps_jobs: defaultdict[GpuId, list[JobState]] = defaultdict(list)
        self._events: list[tuple[float, int, Callable[[JobState], None], JobState, int]] = []
        self._order = count()
        self._now_s = 0.0
        self._has_news = False  # whether a job has come, started or ended since the last plan
        self._result = SimulationResult(urgent=settings.urgent)
        self._lengths_s: tuple[float, ...] = ()
        self._rates_by_workload: dict[str, tuple[Rate, ...]] = {}
        self._totals_by_workload: defaultdict[str, deque[float]] = defaultdict(
            lambda: deque(maxlen=similar_jobs.TOTALS_KEPT)
        )

    def run(self, jobs: Sequence[TraceJob], on_finish: Callable[[], object] = lambda: None) -> SimulationResult:
        for job in sorted(jobs, key=lambda job: job.submit_s):
            self._schedule(job.submit_s, self._queue, self._state_of(job))
        memory: Memory = {}
        wake_at_s, idle_plans = math.inf, 0
        minor_news_waits_s = GAPS_FOR_MINOR_NEWS * plan_gap_s(job.duration_s for job in jobs) if jobs else 0.0
        while idle_plans < _MAX_IDLE_PLANS and self._advance(wake_at_s, on_finish):
            self._show_the_front_of_the_queue()
            if self._unseen and not self._has_news and self._now_s < wake_at_s:
                wake_at_s = min(wake_at_s, self._now_s + minor_news_waits_s)
                continue
            snapshot = Snapshot(self._now_s, self._gpus, self._views(), lengths_s=self._lengths_s)
            plan = self._checked_plan(snapshot, memory)
            memory, self._has_news = plan.memory, False
            wake_at_s = math.inf if plan.wake_at_s is None else plan.wake_at_s
            for change in plan.changes:
                self._move(change)
            idle_plans = 0 if self._events else idle_plans + 1
        if self._active:
            stuck = next(iter(self._active.values())).job
            raise MisoError(f"job {stuck.id} ({stuck.workload}) fits no slice that this policy makes.")
        return self._result

    def _show_the_front_of_the_queue(self) -> None:
        room = len(self._unseen)
        if room and len(self._active) + room > _SHOWN_BEYOND_FREE_SLICES:
            shares = [run.share for run in self._active.values() if run.place]
            free_slices = round((self._settings.gpus - sum(shares)) * self._settings.model.whole.compute)
            room = min(room, free_slices + _SHOWN_BEYOND_FREE_SLICES - (len(self._active) - len(shares)))
        for _ in range(room):
            self._arrive(self._unseen.popleft())

    def _state_of(self, job: TraceJob) -> JobState:
        curve = self._settings.curves[job.workload]
        least = max(curve.floor.memory_share, self._settings.pinned_share_of_gpu * (job.id in self._settings.pinned))
        return JobState(job, curve, replace(curve.floor, memory_share=least))

    def _checked_plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        """Calls the policy. An invalid plan ends the simulation, because skipping it would distort the results."""
        try:
            began_s = time.perf_counter()
            plan = call_policy(self._policy, snapshot, memory, wants_reasons=False)
            self._result.plan_s.append(time.perf_counter() - began_s)
            validate(
                snapshot, plan, uses_mps=self._settings.allows_mps, checks_mps_memory=self._settings.checks_mps_memory
            )
        except PlanRefused as error:
            raise PlanRefused(f"at {self._now_s:,.0f} s: {error}") from error
        return plan

    def _schedule(self, at_s: float, handler: Callable[[JobState], None], run: JobState) -> None:
        heapq.heappush(self._events, (at_s, next(self._order), handler, run, run.version))

    def _advance(self, wake_at_s: float, on_finish: Callable[[], object]) -> bool:
        """Advances the clock to the next event and handles it. Returns False if no event is left."""
        events = self._events
        while events and events[0][3].version != events[0][4]:
            heapq.heappop(events)
        next_s = min(events[0][0], wake_at_s) if events else wake_at_s
        if next_s == math.inf or not (events or self._active):
            return False
        self._now_s = max(self._now_s, next_s)
        while events and events[0][0] <= self._now_s + _EPSILON:
            _, _, handler, run, version = heapq.heappop(events)
            if version == run.version:
                handler(run)
                if handler == self._finish:
                    on_finish()
        return True

    def _queue(self, run: JobState) -> None:
        if run.job.id in self._settings.urgent:
            self._show_the_front_of_the_queue()
            self._arrive(run)
        else:
            self._unseen.append(run)

    def _arrive(self, run: JobState) -> None:
        self._active[run.job.id] = run
        self._has_news = True

    def _finish(self, run: JobState) -> None:
        self._leave(run)
        self._result.restarts[run.job.id] = run.starts - 1
        del self._active[run.job.id]
        self._has_news = True
        self._lengths_s = (*self._lengths_s[1 - LENGTHS_KEPT :], run.served_s)
        if self._uses_history(run):
            self._totals_by_workload[run.job.workload].append(run.job.duration_s / run.curve.step_s)
            self._forget_views_of(run.job.workload)

    def _forget_views_of(self, workload: str) -> None:
        for run in self._active.values():
            if run.job.workload == workload:
                run.view = None

    def _uses_history(self, run: JobState) -> bool:
        return self._settings.history and run.job.id not in self._settings.pinned

    def _become_ready(self, run: JobState) -> None:
        """Changes no state. The event only triggers a plan, because the job has become movable again."""

    def _measure(self, run: JobState) -> None:
        model = self._settings.model
        assert run.place
        profile = run.place.slice_profile(model)
        rate = run.speed / run.curve.step_s * self._settings.measurement_noise()
        run.rates = (*run.rates, Rate(model.name, profile.name, model.share(profile), rate))
        run.view = None
        if self._uses_history(run):
            self._rates_by_workload[run.job.workload] = similar_jobs.merged(
                run.rates, self._rates_by_workload.get(run.job.workload, ())
            )
            self._forget_views_of(run.job.workload)

    def _move(self, change: Change) -> None:
        run, settings = self._active[change.job_id], self._settings
        self._leave(run)
        if not change.place:
            return
        if run.job.id in settings.limits_s:
            size = change.place.guaranteed_profile(settings.model)
            run.ends_by_s = self._now_s + run_limit_s(self._new_view(run), settings.model.share(size))
        run.place, run.since_s = change.place, self._now_s
        run.ready_s = self._now_s + (settings.restart_cost_s if run.starts else settings.first_start_s)
        run.starts += 1
        if change.place.shared:
            self._mps_jobs[change.place.gpu_id].append(run)
            self._update_mps_shares(change.place.gpu_id)
            return
        profile = change.place.slice_profile(settings.model)
        self._set_speed(run, settings.model.share(profile))
        if run.job.id in settings.pinned and run.job.id in settings.limits_s:
            return  # the policy learns nothing more of it, and a site's run is spared a plan
        if settings.measure_s is not None and all(rate.profile != profile.name for rate in run.rates):
            self._schedule(run.ready_s + settings.measure_s, self._measure, run)
        elif run.ready_s > self._now_s and not settings.moves_while_restarting:
            self._schedule(run.ready_s, self._become_ready, run)

    def _leave(self, run: JobState) -> None:
        self._record_progress(run)
        place, run.place = run.place, None
        if place and place.shared:
            self._mps_jobs[place.gpu_id].remove(run)
            self._update_mps_shares(place.gpu_id)

    def _update_mps_shares(self, gpu_id: GpuId) -> None:
        for run in self._mps_jobs[gpu_id]:
            self._record_progress(run)
            self._set_speed(run, 1 / len(self._mps_jobs[gpu_id]))

    def _set_speed(self, run: JobState, share: float) -> None:
        run.share, run.speed = share, float(run.curve.at(share))
        self._schedule(max(self._now_s, run.ready_s) + (run.job.duration_s - run.work_s) / run.speed, self._finish, run)

    def _record_progress(self, run: JobState) -> None:
        """Records the job's progress since its last change, and cancels its scheduled events."""
        run.version += 1
        run.view = None
        if not run.place:
            return
        working_s = min(max(run.since_s, run.ready_s), self._now_s)
        for start_s, end_s, speed in ((run.since_s, working_s, 0.0), (working_s, self._now_s, run.speed)):
            if end_s > start_s:
                self._result.segments.append(Segment(run.job.id, start_s, end_s, run.place, not speed, speed))
        run.work_s += (self._now_s - working_s) * run.speed
        run.worked_s += self._now_s - working_s
        run.served_s += (self._now_s - working_s) * run.share
        run.since_s = self._now_s

    def _views(self) -> tuple[Job, ...]:
        """A job at work differs from its last view only in its progress, and a waiting job not at all."""
        now_s, views = self._now_s, []
        for run in self._active.values():
            view = run.view
            if view is None:
                view = self._new_view(run)
                if not run.place or now_s >= run.ready_s:
                    run.view, run.viewed_s = view, now_s
            elif run.place:
                since_s = now_s - run.viewed_s
                work_s = since_s * run.speed
                view = replace(
                    view,
                    worked_s=view.worked_s + since_s,
                    batches=view.batches + work_s / run.curve.step_s if view.resizable else 0,
                    served_s=view.served_s + since_s * run.share,
                    limit_s=view.limit_s and view.limit_s - work_s,
                )
                if view.ends_by_s and view.ends_by_s < now_s:
                    view = replace(view, ends_by_s=now_s)
            views.append(view)
        return tuple(views)

    def _new_view(self, run: JobState) -> Job:
        settings, job = self._settings, run.job
        ready_s = run.ready_s if run.ready_s > run.since_s else run.since_s
        unrecorded_s = self._now_s - ready_s if run.place and self._now_s > ready_s else 0.0
        resizable = job.id not in settings.pinned
        can_save = settings.moves_while_restarting or self._now_s + _EPSILON >= run.ready_s
        batches = (run.work_s + unrecorded_s * run.speed) / run.curve.step_s if resizable else 0
        total = job.duration_s / run.curve.step_s if settings.totals and run.starts and resizable else None
        uses_history = settings.history and resizable
        limit_s = settings.limits_s.get(job.id)
        return Job(
            id=job.id,
            submitted_s=job.submit_s,
            floor=run.floor,
            place=run.place,
            resizable=resizable,
            movable=not run.place or (resizable and can_save and run.starts <= settings.max_restarts),
            started=run.starts > 0,
            restarts=run.starts and run.starts - 1,
            restart_cost_s=settings.restart_cost_s,
            worked_s=run.worked_s + unrecorded_s,
            batches=batches,
            total=total or (similar_jobs.usual_total(self._totals_by_workload[job.workload]) if uses_history else None),
            rates=run.rates if resizable else (),
            like_rates=self._rates_by_workload.get(job.workload, ()) if uses_history else (),
            cpus=run.cpus,
            ram_mib=run.ram_mib,
            served_s=run.served_s + unrecorded_s * run.share,
            urgent=job.id in settings.urgent,
            limit_s=limit_s and limit_s - run.work_s - unrecorded_s * run.speed,
            limit_stretches=limit_s is not None,
            ends_by_s=max(run.ends_by_s, self._now_s) if run.place and run.ends_by_s else None,
        )
