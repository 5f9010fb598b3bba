"""A site on which every job asks for whole GPUs. A job stays in Slurm's queue until the planner gives it a slice."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from slurm_miso.model.geometry import Profile
from slurm_miso.model.job_kind import JobKind
from slurm_miso.model.plan import Change
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.evidence import WATCH_S
from slurm_miso.policies.routing.proved import highest_peak_mib
from slurm_miso.policies.routing.refusal import Refusal
from slurm_miso.policies.routing.router import Grant, Router
from slurm_miso.policies.routing.useful import Host, useful
from slurm_miso.simulator.engine import JobState
from slurm_miso.simulator.experiment import priors_without_own_curve, settings_and_policy
from slurm_miso.simulator.whole_site.description import RoutingFigures, Site, SiteJob
from slurm_miso.simulator.whole_site.engine import SiteEngine, SiteSchedule
from slurm_miso.simulator.whole_site.node_use import Resources
from slurm_miso.simulator.whole_site.routing_desk import GpuRequest, RoutingDesk
from slurm_miso.simulator.whole_site.slurm_queue import Queued

RATE_NOISE = 0.1
FAILS_AFTER_S = 60.0  # on a slice that does not hold the job
_JOBS_JUDGED = 256  # from the front of the queue
_WHOLE_WORK_RATE = 0.1  # less than any slice can do, so that only the ratio of two rates says anything


class RoutedEngine(SiteEngine):
    def __init__(self, site: Site, jobs: Sequence[SiteJob]) -> None:
        self._jobs = {job.id: job for job in (*site.watched, *jobs) if job.gpus == 1 and job.workload and job.kind}
        self._asking = {job.id: job for job in jobs if site.uses_slices(job)}  # these need no router
        on_slices = self._jobs | self._asking
        traced = [job.traced for job in on_slices.values()]
        settings, policy = settings_and_policy(site.setup, site.policy, traced)
        limits_s = {job.id: job.planned_s for job in on_slices.values() if job.limit_s is not None}
        super().__init__(site, replace(settings, pinned=frozenset(on_slices), limits_s=limits_s), policy)
        priors = priors_without_own_curve(site.setup, traced)
        routers = {workload: Router(site.max_slowdown, prior) for workload, prior in priors.items()}
        self._desk = RoutingDesk(settings.model, {job.id: routers[job.workload] for job in traced}.__getitem__)
        self._requests = {job.id: _request_of(job) for job in self._jobs.values()}
        self._routable: dict[str, Queued] = {}  # those that wait, in Slurm's order
        self._grants: dict[str, Grant] = {}
        self._planned_for: tuple[int, int] | None = None  # the running jobs and the leases, if no job waited
        self._review_at_s = math.inf  # when the last plan asked for another
        self._failed: set[str] = set()
        self._random = np.random.default_rng(site.setup.seed)
        for job in site.watched:
            self._watch(self._slice_state_of(job))

    def replay(self, jobs: Sequence[SiteJob], on_finish: Callable[[], object]) -> SiteSchedule:
        schedule = super().replay(jobs, on_finish)
        singles = max(1, sum(job.gpus == 1 for job in jobs))
        whole = self._settings.model.whole.name
        routed = (it for it in schedule.segments if it.place.profile != whole and it.job_id in self._jobs)
        speeds = {it.job_id: it.speed for it in routed if not it.has_failed}
        slowed = sum(1 / speed > self._site.max_slowdown * (1 + RATE_NOISE) for speed in speeds.values())
        figures = RoutingFigures(len(speeds) / singles, slowed / singles, len(self._failed) / singles)
        return replace(schedule, routing=figures)

    def _submit(self, job: SiteJob) -> None:
        if job.id in self._asking:
            super()._submit(job)
            return
        queued = self._queue_for_whole_gpus(job)
        if job.id in self._jobs:
            self._routable[job.id] = queued

    def _whole_jobs_waiting(self) -> Iterator[Queued]:
        granted = {self._routable[job_id] for job_id in self._grants}
        return (queued for queued in self._slurm.waiting if queued not in granted)

    def _plan(self) -> None:
        """Pinned jobs never move, so a plan is needed only for a waiting job or an ending lease."""
        is_due = self._review_at_s <= self._now_s
        if self._grants or self._asking or is_due or self._planned_for != (len(self._active), len(self._borrowed)):
            super()._plan()
            self._planned_for = None if self._grants else (len(self._active), len(self._borrowed))
            self._review_at_s = self._wake_at_s
        self._wake_at_s = self._review_at_s

    def _show_more_jobs(self) -> bool:
        return super()._show_more_jobs() | self._route()

    def _route(self) -> bool:
        """Shows the planner the jobs that may have a slice. Returns whether they have changed."""
        waiting = map(self._requests.__getitem__, islice(self._routable, _JOBS_JUDGED))
        is_useful = cache(self._is_useful)
        before, self._grants = (
            self._grants,
            self._desk.grants(waiting, lambda job_id, grant: is_useful(grant.size, self._jobs[job_id].needs)),
        )
        if self._grants == before:
            return False
        shown = {job_id: self._active.pop(job_id) for job_id in before}
        for job_id, grant in self._grants.items():
            run = shown.get(job_id) or self._slice_state_of(self._jobs[job_id])
            if run.floor != grant.floor:
                run.floor, run.view = grant.floor, None
            self._arrive(run)
        self._active = dict(sorted(self._active.items(), key=lambda item: item[1].job.submit_s))
        if not self._grants:
            self._slurm.leases = []
        return True

    def _is_useful(self, size: Profile, needs: Resources) -> bool:
        model, used = self._settings.model, dict.fromkeys((gpu.id for gpu in self._shown_gpus()), 0)
        for run in self._active.values():
            if run.place:
                used[run.place.gpu_id] |= run.place.slots(model)
        roomy = {node for (node, _), slots in used.items() if any(not slots & size.mask(at) for at in size.starts)}
        hosts = [
            Host(name, self._site.gpus_per_node, *self._site.node_size, len(free), name in roomy and left.holds(needs))
            for name, free, left in zip(self._names, self._slurm.free, self._node_use.free, strict=False)
        ]
        return not isinstance(useful(*needs, hosts, self._slurm.wanted_gpus), Refusal)

    def _start_whole_job(self, job: SiteJob, gpus: list[int]) -> None:
        super()._start_whole_job(job, gpus)
        if self._grants.pop(job.id, None):
            del self._active[job.id]
            if not self._grants:
                self._slurm.leases = []
        if self._routable.pop(job.id, None):
            self._schedule(self._now_s + min(job.duration_s, WATCH_S), self._watch, self._slice_state_of(job))

    def _move(self, change: Change) -> None:
        run, model = self._active[change.job_id], self._settings.model
        if run.job.id in self._asking:
            super()._move(change)
            return
        if not change.place:
            return
        queued = self._routable.pop(run.job.id)
        del self._grants[run.job.id], self._whole_views[queued]
        self._slurm.withdraw(queued)
        super()._move(change)
        size = change.place.slice_profile(model)
        self._desk.note_start(self._requests[run.job.id], size.name)
        if not run.curve.floor.admits(model, size):
            run.version += 1
            self._schedule(self._now_s + FAILS_AFTER_S, self._fail, run)
        elif (run.ready_s - self._now_s) + run.job.duration_s / run.speed > WATCH_S:
            self._schedule(self._now_s + WATCH_S, self._watch, run)

    def _finish(self, run: JobState) -> None:
        if self._asking.pop(run.job.id, None):
            super()._finish(run)
            return
        if self._jobs[run.job.id].fails:  # a node cannot tell that the slice was not the cause
            self._fail(run)
            return
        if self._now_s - run.since_s <= WATCH_S:
            self._watch(run)
        self._desk.note_end(self._requests[run.job.id])
        super()._finish(run)

    def _fail(self, run: JobState) -> None:
        self._watch(run, RunEnd.FAILED)
        self._desk.note_end(self._requests[run.job.id])
        first = len(self._result.segments)
        self._leave(run)
        self._result.segments[first:] = [it._replace(has_failed=True) for it in self._result.segments[first:]]
        del self._active[run.job.id]
        self._failed.add(run.job.id)
        self._has_news = True
        self._queue_for_whole_gpus(replace(self._jobs[run.job.id], submit_s=self._now_s))

    def _watch(self, run: JobState, end: RunEnd = RunEnd.RUNNING) -> None:
        """Gives the router the job's peak and use, and its speed with noise. Not even its length."""
        model, job, request = self._settings.model, self._jobs[run.job.id], self._requests[run.job.id]
        if job.fails and job.duration_s <= WATCH_S:
            end = RunEnd.FAILED
        needed = run.curve.floor.smallest(model) or model.whole
        speed = run.speed if run.place else 1.0
        work_rate = _WHOLE_WORK_RATE * speed * math.exp(self._random.normal(0, RATE_NOISE))
        record = WatchedRun(
            job_id=request.id,
            raw_id=request.id,
            run=0,
            uid=0,
            name="",
            node="",
            began_s=math.floor(self._now_s) - WATCH_S,
            ended_s=math.floor(self._now_s),
            gpu=model.name,
            memory_mib=0,
            peak_mib=job.peak_mib or highest_peak_mib(needed),
            use=None if run.place else job.use,
            samples=int(WATCH_S),
            profile=run.place.profile if run.place else "",
            end=end,
            job_kind=JobKind(job.kind, job.numbers),
            limit_s=request.candidate.limit_s,
            needs_whole_gpu="",
            work_rate=work_rate if self._site.gives_work_rate else None,
        )
        self._desk.record(record)


def _request_of(job: SiteJob) -> GpuRequest:
    array, is_task, _ = job.id.partition("_")
    return GpuRequest(job.id, job.kind, Candidate(job.numbers, array if is_task else "", job.limit_s))
