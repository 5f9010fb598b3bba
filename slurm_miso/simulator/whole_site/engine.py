"""Runs the daemon's planner on a whole site. The slices are the plain simulator's; this adds Slurm and the leases."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Change, Memory, Plan, Policy
from slurm_miso.model.pool import LeaseRequest, LeaseTerm, Lender, Pool, WholeGpuJob
from slurm_miso.model.snapshot import Gpu, Node, Snapshot
from slurm_miso.policies import PlanRefused
from slurm_miso.simulator.engine import GAPS_FOR_MINOR_NEWS, Engine, EngineSettings, JobState, Segment, plan_gap_s
from slurm_miso.simulator.results import JobTimes, times_of
from slurm_miso.simulator.whole_site.description import RoutingFigures, Site, SiteFigures, SiteJob, figures_of
from slurm_miso.simulator.whole_site.node_use import NOTHING, NodeUse, Resources
from slurm_miso.simulator.whole_site.slurm_queue import Queued, SlurmQueue

# The policy sees only the front of a long queue, so that an overloaded run takes time in proportion to its jobs.
_SLICE_JOBS_SHOWN, _SHOWN_PER_GPU, _WHOLE_JOBS_SHOWN = 256, 8, 100
_BUSY_FROM_JOBS = 12  # on a quieter site, each event has a plan of its own
_MAX_RETURNS = 8  # the plans that give GPUs back at one instant
_MAX_IDLE_PLANS = 100_000


@dataclass(frozen=True)
class SiteSchedule:
    figures: SiteFigures
    segments: list[Segment]  # a job of several GPUs has one on each; `place.gpu` counts across the site
    restarts: dict[str, int]  # of the jobs that ran on slices
    jobs: list[JobTimes]
    routing: RoutingFigures | None = None

    def summary(self) -> dict[str, float]:
        return asdict(self.figures) | (asdict(self.routing) if self.routing else {})


class SiteEngine(Engine):
    def __init__(self, site: Site, settings: EngineSettings, policy: Policy) -> None:
        super().__init__(settings, policy)
        self._site, shared = site, settings.gpus - site.dedicated
        self._names = [f"node{number}" for number in range(-(-settings.gpus // site.gpus_per_node))]
        self._node_use = NodeUse(len(self._names), site.node_size)
        self._slurm = SlurmQueue(shared, site.gpus_per_node, self._node_use)
        self._numbers = {name: number for number, name in enumerate(self._names)}
        self._dedicated = [self._gpu(number, None) for number in range(shared, settings.gpus)]
        self._borrowed: dict[int, Gpu] = {}
        self._busy_until_s: list[dict[int, float]] = [{} for _ in self._slurm.free]
        self._slow_nodes: set[int] = set()
        self._whole_ends: list[tuple[float, int, list[int]]] = []
        self._whole_views: dict[Queued, WholeGpuJob] = {}
        self._backlog: deque[SiteJob] = deque()
        self._memory: Memory = {}
        self._wake_at_s = math.inf
        self._planned_s, self._plan_gap_s = -math.inf, 0.0
        self._lenders: dict[int, Lender] = {}
        self._sequence = count()

    def _gpu(self, number: int, until_s: float | None) -> Gpu:
        lease = None if until_s is None else LeaseTerm(until_s)
        return Gpu(self._names[number // self._site.gpus_per_node], number, self._settings.model, lease=lease)

    def replay(self, jobs: Sequence[SiteJob], on_finish: Callable[[], object]) -> SiteSchedule:
        arrivals = deque(sorted(jobs, key=lambda job: job.submit_s))
        self._plan_gap_s = plan_gap_s(job.duration_s for job in jobs)
        first_s, idle_plans = arrivals[0].submit_s, 0
        while arrivals or self._whole_ends or self._active or self._backlog or self._borrowed:
            outside_s = min(
                arrivals[0].submit_s if arrivals else math.inf, self._whole_ends[0][0] if self._whole_ends else math.inf
            )
            next_s = min(outside_s, self._wake_at_s)
            if not self._advance(next_s, on_finish):
                if next_s == math.inf:
                    idle_plans = _MAX_IDLE_PLANS
                self._now_s = max(self._now_s, next_s)
            idle_plans = 0 if self._events or outside_s < math.inf else idle_plans + 1
            if idle_plans >= _MAX_IDLE_PLANS:
                stuck = next(iter(self._active.values())).job
                raise MisoError(f"job {stuck.id} ({stuck.workload}) fits no slice that this policy makes.")
            while self._whole_ends and self._whole_ends[0][0] <= self._now_s:
                self._end_whole_job(heapq.heappop(self._whole_ends)[2])
                on_finish()
            while arrivals and arrivals[0].submit_s <= self._now_s:
                self._submit(arrivals.popleft())
                self._has_news = True
            self._settle()
        held_s = self._slurm.gpu_seconds(self._now_s) + self._site.dedicated * (self._now_s - first_s)
        restarts = self._result.restarts
        times = times_of((job.traced for job in jobs), self._result.segments, restarts)
        scored = [own for own, job in zip(times, jobs, strict=True) if job.is_scored]
        return SiteSchedule(figures_of(scored, held_s, self._result.plan_s), self._result.segments, restarts, times)

    def _submit(self, job: SiteJob) -> None:
        if self._site.uses_slices(job):
            self._backlog.append(job)
        else:
            self._queue_for_whole_gpus(job)

    def _queue_for_whole_gpus(self, job: SiteJob) -> Queued:
        shape = self._site.shape(job.gpus)
        queued = Queued(job.submit_s, *shape, job.planned_s, job, needs=job.needs)
        self._slurm.submit(queued)
        self._whole_views[queued] = WholeGpuJob(job.id, job.submit_s, *shape, job.limit_s and job.planned_s)
        return queued

    def _end_whole_job(self, gpus: list[int]) -> None:
        self._slurm.release(gpus, self._now_s)
        for gpu in gpus:
            del self._busy_until_s[gpu // self._site.gpus_per_node][gpu]
        self._has_news = True

    def _settle(self) -> None:
        """Slurm acts at every event. The planner acts now, or is given a time at which to wake."""
        self._has_news |= self._run_slurm()
        jobs = len(self._active) + len(self._whole_ends) + len(self._slurm.waiting)
        gap_s = self._plan_gap_s if jobs >= _BUSY_FROM_JOBS else 0.0
        due_s = self._planned_s + gap_s if self._has_news else self._now_s + GAPS_FOR_MINOR_NEWS * gap_s
        self._wake_at_s = min(self._wake_at_s, due_s)
        if self._wake_at_s <= self._now_s:
            self._show_more_jobs()
            self._plan()
            self._planned_s, self._has_news = self._now_s, False

    def _plan(self) -> None:
        """Borrowing takes no time, so Slurm and the planner take turns until neither has more to do."""
        self._wake_at_s, returns = math.inf, 0
        while self._active or self._borrowed:
            plan = self._checked_plan(self._snapshot(), self._memory)
            self._carry_out(plan)
            returns += any(it.until_s is None for it in plan.lease_changes)
            if returns > _MAX_RETURNS:
                # The policy has no use for the GPUs that it is lent. The daemon then pauses its leases too.
                self._slurm.leases = []
            if not (self._run_slurm() | self._show_more_jobs()):
                return

    def _show_more_jobs(self) -> bool:
        """Returns whether the planner should be asked again."""
        if not self._backlog:
            return False
        shown = min(_SLICE_JOBS_SHOWN, _SHOWN_PER_GPU * self._settings.gpus)
        room = shown - sum(not run.place for run in self._active.values())
        for _ in range(min(room, len(self._backlog))):
            job = self._backlog.popleft()
            run = self._slice_state_of(job)
            if job.id in self._settings.pinned:
                run.floor = self._site.pinned_floors.get(job.workload, run.floor)
            self._arrive(run)
        return room > shown // 2  # otherwise the policy had plenty to choose from

    def _slice_state_of(self, job: SiteJob) -> JobState:
        run = self._state_of(job.traced)
        run.cpus, run.ram_mib = job.needs
        return run

    def _move(self, change: Change) -> None:
        run = self._active[change.job_id]
        super()._move(change)
        if run.place:
            needs = Resources(run.cpus, run.ram_mib)
            self._node_use.hold(self._numbers[run.place.node], run.job.id, needs, run.ends_by_s or math.inf)

    def _leave(self, run: JobState) -> None:
        if run.place:
            self._node_use.release(self._numbers[run.place.node], run.job.id)
        super()._leave(run)

    def _shown_nodes(self) -> dict[str, Node]:
        if self._site.node_size == NOTHING:
            return {}
        cpus, ram_mib = (total / self._site.gpus_per_node for total in self._site.node_size)
        free_on = zip(self._names, self._node_use.free, strict=True)
        return {name: Node(free.cpus, free.ram_mib, cpus, ram_mib) for name, free in free_on}

    def _run_slurm(self) -> bool:
        """Returns whether the planner has news."""
        slurm, now_s = self._slurm, self._now_s
        started = slurm.start_what_fits(now_s)
        for queued, gpus in started:
            if isinstance(queued.owner, SiteJob):
                del self._whole_views[queued]
                self._start_whole_job(queued.owner, gpus)
            else:
                self._borrowed[gpus[0]] = self._gpu(gpus[0], now_s + queued.limit_s)
        was_slow, self._slow_nodes = self._slow_nodes, slurm.nodes_that_keep_leases_waiting()
        slurm.changed_nodes |= was_slow ^ self._slow_nodes
        return bool(started or self._slow_nodes - was_slow)

    def _start_whole_job(self, job: SiteJob, gpus: list[int]) -> None:
        now_s, per_node = self._now_s, self._site.gpus_per_node
        heapq.heappush(self._whole_ends, (now_s + job.duration_s, next(self._sequence), gpus))
        for gpu in gpus:
            self._busy_until_s[gpu // per_node][gpu] = now_s + job.planned_s
        for gpu in gpus[: job.gpus]:
            place = Place.whole_gpu((self._names[gpu // per_node], gpu), self._settings.model)
            self._result.segments.append(Segment(job.id, now_s, now_s + job.duration_s, place, False, 1.0))

    def _shown_gpus(self) -> tuple[Gpu, ...]:
        return (*self._dedicated, *map(self._borrowed.__getitem__, sorted(self._borrowed)))

    def _whole_jobs_waiting(self) -> Iterator[Queued]:
        return iter(self._slurm.waiting)

    def _snapshot(self) -> Snapshot:
        seen = self._views()
        gpus, nodes = self._shown_gpus(), self._shown_nodes()
        if self._site.sharing != "pool":
            return Snapshot(self._now_s, gpus, seen, nodes, lengths_s=self._lengths_s)
        for node in sorted(self._slurm.changed_nodes):
            free, busy = len(self._slurm.free[node]), tuple(self._busy_until_s[node].values())
            self._lenders[node] = Lender(
                self._names[node], self._settings.model, free, busy, node not in self._slow_nodes
            )
        self._slurm.changed_nodes.clear()
        lenders = tuple(self._lenders.values())
        waiting = tuple(map(self._whole_views.__getitem__, islice(self._whole_jobs_waiting(), _WHOLE_JOBS_SHOWN)))
        return Snapshot(self._now_s, gpus, seen, nodes, lengths_s=self._lengths_s, pool=Pool(lenders, waiting))

    def _carry_out(self, plan: Plan) -> None:
        self._memory, self._wake_at_s = plan.memory, plan.wake_at_s or math.inf
        for change in plan.changes:
            self._move(change)
        for lease_change in plan.lease_changes:
            number = lease_change.gpu_id[1]
            if lease_change.until_s is None:
                del self._borrowed[number]
                self._slurm.release([number], self._now_s)
            else:
                self._borrowed[number] = self._gpu(number, lease_change.until_s)
                self._slurm.set_end(number, lease_change.until_s)
        if any(gpu.lease and gpu.lease.until_s < self._now_s for gpu in self._borrowed.values()):
            raise PlanRefused(f"at {self._now_s:,.0f} s: a lease has run out under its jobs.")
        self._slurm.leases = sorted(map(self._lease_for, plan.lease_requests), key=lambda it: it.rank)

    def _lease_for(self, request: LeaseRequest) -> Queued:
        rank = math.inf if request.is_spare else self._active[request.job_id].job.submit_s
        nodes = None if request.nodes is None else {self._numbers[name] for name in request.nodes}
        return Queued(rank, 1, 1, request.limit_s, request, nodes)
