"""The event loop. It alone knows each job's true curve and length; a policy sees a snapshot."""

import heapq
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from msgspec.structs import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuId, GpuModel, Place
from slurm_miso.model.plan import Change, Memory, Plan, Policy
from slurm_miso.model.snapshot import LENGTHS_KEPT, Floor, Gpu, Job, Rate, Snapshot
from slurm_miso.policies.validation import PlanRefused, call_policy, validate
from slurm_miso.speed import likeness
from slurm_miso.speed.curve import Curve
from slurm_miso.traces.jobs import TraceJob

NODE = "sim"
_EPSILON = 1e-7
_MAX_IDLE_PLANS = 100_000  # ends a run whose policy keeps asking to be woken, with no job running or yet to arrive


class Segment(NamedTuple):
    """A stretch of one job in one place at one speed."""

    job_id: str
    start_s: float
    end_s: float
    place: Place
    is_restart: bool
    speed: float


@dataclass(frozen=True)
class EngineSettings:
    model: GpuModel
    gpus: int
    curves: Mapping[str, Curve]
    restart_cost_s: float = 30.0
    first_start_s: float = 0.0
    measure_s: float | None = 10.0  # None for a policy that does not look at rates
    totals: bool = True  # whether jobs say how many batches they have
    moves_while_restarting: bool = False  # MISO's rules allow it; a real job cannot save until it has begun
    pinned: frozenset[str] = frozenset()
    misread: Callable[[], float] = lambda: 1.0  # a factor on each rate that is seen
    history: bool = False  # whether a job's rates and length are known to later jobs of its workload
    pinned_share_of_gpu: float = 0.0  # the least memory that a pinned job is given, since nobody measures its peak
    urgent: frozenset[str] = frozenset()
    max_restarts: float = math.inf  # a job that has had this many is no longer movable
    allows_mps: bool = True
    checks_mps_memory: bool = False


@dataclass
class SimulationResult:
    segments: list[Segment] = field(default_factory=list)
    restarts: dict[str, int] = field(default_factory=dict)
    plan_s: list[float] = field(default_factory=list)
    urgent: frozenset[str] = frozenset()


@dataclass(slots=True)
class _Run:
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
    version: int = 0  # events of an earlier version are void
    waiting_view: Job | None = None


class Engine:
    def __init__(self, world: EngineSettings, policy: Policy) -> None:
        self._world, self._policy = world, policy
        self._gpus = tuple(Gpu(NODE, index, world.model) for index in range(world.gpus))
        self._active: dict[str, _Run] = {}
        self._sharers: defaultdict[GpuId, list[_Run]] = defaultdict(list)
        self._events: list[tuple[float, int, Callable[[_Run], None], _Run, int]] = []
        self._order = count()
        self._now_s = 0.0
        self._outcome = SimulationResult(urgent=world.urgent)
        self._lengths_s: tuple[float, ...] = ()
        self._like_rates: dict[str, tuple[Rate, ...]] = {}
        self._like_totals: defaultdict[str, deque[float]] = defaultdict(lambda: deque(maxlen=likeness.TOTALS_KEPT))

    def run(self, jobs: Sequence[TraceJob], on_finish: Callable[[], object] = lambda: None) -> SimulationResult:
        for job in sorted(jobs, key=lambda job: job.submit_s):
            curve = self._world.curves[job.workload]
            least = max(curve.floor.memory_share, self._world.pinned_share_of_gpu * (job.id in self._world.pinned))
            self._at(job.submit_s, self._arrive, _Run(job, curve, replace(curve.floor, memory_share=least)))
        memory: Memory = {}
        wake_at_s: float | None = None
        idle_plans = 0
        while idle_plans < _MAX_IDLE_PLANS and self._advance(wake_at_s, on_finish):
            seen = tuple([run.waiting_view or self._view(run) for run in self._active.values()])
            snapshot = Snapshot(self._now_s, self._gpus, seen, lengths_s=self._lengths_s)
            plan = self._checked_plan(snapshot, memory)
            memory, wake_at_s = plan.memory, plan.wake_at_s
            for change in plan.changes:
                self._move(change)
            idle_plans = 0 if self._events else idle_plans + 1
        if self._active:
            stuck = next(iter(self._active.values())).job
            raise MisoError(f"job {stuck.id} ({stuck.workload}) fits no slice that this policy makes.")
        return self._outcome

    def _checked_plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        """A refusal ends the run, since results would no longer be those of the policy as it was written."""
        try:
            began_s = time.perf_counter()
            plan = call_policy(self._policy, snapshot, memory, wants_reasons=False)
            self._outcome.plan_s.append(time.perf_counter() - began_s)
            validate(snapshot, plan, uses_mps=self._world.allows_mps, checks_mps_memory=self._world.checks_mps_memory)
        except PlanRefused as error:
            raise PlanRefused(f"at {self._now_s:,.0f} s: {error}") from error
        return plan

    def _at(self, at_s: float, happen: Callable[[_Run], None], run: _Run) -> None:
        heapq.heappush(self._events, (at_s, next(self._order), happen, run, run.version))

    def _advance(self, wake_at_s: float | None, on_finish: Callable[[], object]) -> bool:
        """To the next instant at which something happens; false if nothing ever will."""
        events = self._events
        while events and events[0][3].version != events[0][4]:
            heapq.heappop(events)
        times = [at_s for at_s in (events[0][0] if events else None, wake_at_s) if at_s is not None]
        if not times or not (events or self._active):
            return False
        self._now_s = max(self._now_s, min(times))
        while events and events[0][0] <= self._now_s + _EPSILON:
            _, _, happen, run, version = heapq.heappop(events)
            if version == run.version:
                happen(run)
                if happen == self._finish:
                    on_finish()
        return True

    def _arrive(self, run: _Run) -> None:
        self._active[run.job.id] = run

    def _finish(self, run: _Run) -> None:
        self._leave(run)
        self._outcome.restarts[run.job.id] = run.starts - 1
        del self._active[run.job.id]
        self._lengths_s = (*self._lengths_s[1 - LENGTHS_KEPT :], run.served_s)
        if self._remembers(run):
            self._like_totals[run.job.workload].append(run.job.duration_s / run.curve.step_s)

    def _remembers(self, run: _Run) -> bool:
        return self._world.history and run.job.id not in self._world.pinned

    def _become_ready(self, run: _Run) -> None:
        """Nothing changes but that it may be moved again."""

    def _measure(self, run: _Run) -> None:
        model = self._world.model
        assert run.place
        profile = run.place.slice_profile(model)
        rate = run.speed / run.curve.step_s * self._world.misread()
        run.rates = (*run.rates, Rate(model.name, profile.name, model.share(profile), rate))
        if self._remembers(run):
            self._like_rates[run.job.workload] = likeness.merged(run.rates, self._like_rates.get(run.job.workload, ()))
            for other in self._active.values():
                other.waiting_view = None if other.job.workload == run.job.workload else other.waiting_view

    def _move(self, change: Change) -> None:
        run, world = self._active[change.job_id], self._world
        self._leave(run)
        if not change.place:
            return
        run.place, run.since_s = change.place, self._now_s
        run.ready_s = self._now_s + (world.restart_cost_s if run.starts else world.first_start_s)
        run.starts += 1
        if change.place.shared:
            self._sharers[change.place.gpu_id].append(run)
            self._reshare(change.place.gpu_id)
            return
        profile = change.place.slice_profile(world.model)
        self._go(run, world.model.share(profile))
        if world.measure_s is not None and all(rate.profile != profile.name for rate in run.rates):
            self._at(run.ready_s + world.measure_s, self._measure, run)
        elif run.ready_s > self._now_s and not world.moves_while_restarting:
            self._at(run.ready_s, self._become_ready, run)

    def _leave(self, run: _Run) -> None:
        self._settle(run)
        place, run.place, run.waiting_view = run.place, None, None
        if place and place.shared:
            self._sharers[place.gpu_id].remove(run)
            self._reshare(place.gpu_id)

    def _reshare(self, gpu_id: GpuId) -> None:
        for run in self._sharers[gpu_id]:
            self._settle(run)
            self._go(run, 1 / len(self._sharers[gpu_id]))

    def _go(self, run: _Run, share: float) -> None:
        run.share, run.speed = share, float(run.curve.at(share))
        self._at(max(self._now_s, run.ready_s) + (run.job.duration_s - run.work_s) / run.speed, self._finish, run)

    def _settle(self, run: _Run) -> None:
        """Writes down what the job has done since the last change, and voids its coming events."""
        run.version += 1
        if not run.place:
            return
        working_s = min(max(run.since_s, run.ready_s), self._now_s)
        for start_s, end_s, speed in ((run.since_s, working_s, 0.0), (working_s, self._now_s, run.speed)):
            if end_s > start_s:
                self._outcome.segments.append(Segment(run.job.id, start_s, end_s, run.place, not speed, speed))
        run.work_s += (self._now_s - working_s) * run.speed
        run.worked_s += self._now_s - working_s
        run.served_s += (self._now_s - working_s) * run.share
        run.since_s = self._now_s

    def _view(self, run: _Run) -> Job:
        world, job = self._world, run.job
        ready_s = run.ready_s if run.ready_s > run.since_s else run.since_s
        lately_s = self._now_s - ready_s if run.place and self._now_s > ready_s else 0.0
        resizable = job.id not in world.pinned
        can_save = world.moves_while_restarting or self._now_s + _EPSILON >= run.ready_s
        batches = (run.work_s + lately_s * run.speed) / run.curve.step_s if resizable else 0
        total = job.duration_s / run.curve.step_s if world.totals and run.starts and resizable else None
        remembers = world.history and resizable
        view = Job(
            id=job.id,
            submitted_s=job.submit_s,
            floor=run.floor,
            place=run.place,
            resizable=resizable,
            movable=not run.place or (resizable and can_save and run.starts <= world.max_restarts),
            started=run.starts > 0,
            restarts=run.starts and run.starts - 1,
            restart_cost_s=world.restart_cost_s,
            worked_s=run.worked_s + lately_s,
            batches=batches,
            total=total or (likeness.usual_total(self._like_totals[job.workload]) if remembers else None),
            rates=run.rates if resizable else (),
            like_rates=self._like_rates.get(job.workload, ()) if remembers else (),
            served_s=run.served_s + lately_s * run.share,
            urgent=job.id in world.urgent,
        )
        run.waiting_view = None if run.place else view
        return view


World = EngineSettings  # its name in release 0.1.0
Outcome = SimulationResult  # its name in release 0.1.0
