"""MISO's profiling: a GPU's jobs run together on one MPS slice, and then move to the layout that the profile predicts.

`Profiling` has the steps. Its two subclasses decide when profiling begins and ends: by measurements on a cluster,
and by the paper's fixed duration in the simulator.

On a cluster all jobs must be able to save, and none may have requested more than one compute slice. For any other
mix, the layout is chosen from the prior. Profiling ends early if a job leaves, or if a cap has produced no rates
within `horizon_s`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from slurm_miso.model.geometry import Place, gpu_key
from slurm_miso.model.plan import Memory, Rules
from slurm_miso.model.snapshot import Gpu, Job
from slurm_miso.policies.builder import PlanBuilder, Step
from slurm_miso.policies.speed.predictor import CAPS, MOST_JOBS

Layout = Sequence[tuple[Job, Place]]
_PROFILED = "this is the best layout according to the job's MPS profile"


class Profiling:
    """The state of profiling during one plan. Used by itself, it never profiles."""

    def __init__(self, builder: PlanBuilder) -> None:
        self._builder = builder
        self.phases: dict[str, dict[str, Any]] = {}  # by GPU; the policy's memory for its next plan

    def is_active(self, gpu: Gpu) -> bool:
        return gpu_key(gpu.id) in self.phases

    def advance(self, memory: Memory) -> None:
        """Takes the next step on each GPU, before any waiting job is placed."""

    def begin_on_arrival(self, gpu: Gpu, newcomer: Job, layout: Layout) -> bool:
        """True if the GPU's jobs are profiled before they take this layout."""
        return False

    @property
    def wake_at_s(self) -> float | None:
        return None

    def _begin(self, gpu: Gpu, parts: Sequence[tuple[Job, str]], phase: dict[str, Any], reason: str) -> None:
        self.phases[gpu_key(gpu.id)] = phase
        self._move([(job, Place.mps_share(gpu.id, gpu.model, CAPS[0], part)) for job, part in parts], reason)

    def _move(self, steps: Sequence[Step], reason: str) -> None:
        for job, place in steps:
            self._builder.assign(job, place, reason)


class TimedProfiling(Profiling):
    """The paper's model: each arrival is profiled with the GPU's other jobs for a fixed time, without memory limits."""

    def __init__(self, builder: PlanBuilder, duration_s: float) -> None:
        super().__init__(builder)
        self._duration_s = duration_s

    def advance(self, memory: Memory) -> None:
        self.phases = dict(memory)
        if not memory:
            return
        for gpu in self._builder.snapshot.gpus:
            if self.is_active(gpu) and memory[gpu_key(gpu.id)]["until_s"] <= self._builder.snapshot.now_s:
                places, jobs = self.phases.pop(gpu_key(gpu.id))["places"], self._builder.residents[gpu.id]
                self._move([(job, Place(*gpu.id, *places[job.id])) for job in jobs], _PROFILED)

    def begin_on_arrival(self, gpu: Gpu, newcomer: Job, layout: Layout) -> bool:
        jobs = [*self._builder.residents[gpu.id], newcomer]
        if len(jobs) < 2 or gpu.blocked or not all(job.resizable and (job.movable or not job.place) for job in jobs):
            return False
        # The measurement can begin only when the running jobs have restarted.
        until_s = self._builder.snapshot.now_s + self._duration_s + max(job.restart_cost_s for job in jobs)
        phase = {"until_s": until_s, "places": {job.id: [place.profile, place.start] for job, place in layout}}
        self._begin(gpu, [(job, "") for job in jobs], phase, f"the job is being profiled with job {newcomer.id}")
        return True

    @property
    def wake_at_s(self) -> float | None:
        return min((phase["until_s"] for phase in self.phases.values()), default=None)


class MeasuredProfiling(Profiling):
    """On a cluster: the jobs stay at each MPS cap until the daemon has measured them all.

    A program reads its cap when it starts, so each cap takes a move. Jobs start on slices of their own, and are
    profiled only after they have shown that they can save.
    """

    def __init__(self, builder: PlanBuilder, rules: Rules, best_layout: Callable[[Gpu], Layout | None]) -> None:
        super().__init__(builder)
        self._rules, self._best_layout = rules, best_layout

    def advance(self, memory: Memory) -> None:
        for gpu in self._builder.snapshot.gpus:
            jobs, key = list(self._builder.residents[gpu.id]), gpu_key(gpu.id)
            if any(job.place and job.place.shared for job in jobs):
                self.phases[key] = self._continue(gpu, jobs, memory.get(key, {}))
            elif self._should_begin(gpu, jobs) and (layout := self._best_layout(gpu)):
                reason = "the job is to be profiled under MPS, with its owner's other jobs on that GPU"
                self._begin(gpu, [(job, place.profile) for job, place in layout], {"jobs": len(jobs)}, reason)

    def _should_begin(self, gpu: Gpu, jobs: Sequence[Job]) -> bool:
        """An MPS server serves one user. A job that asked for compute slices is exempt, as a cap would take them."""
        most_restarts = self._rules.max_restarts - len(CAPS) - 1
        return (
            gpu.open
            and gpu.model.allows_mps_caps
            and not gpu.blocked
            and 1 < len(jobs) <= MOST_JOBS
            and len({job.user for job in jobs}) == 1
            and not all(job.profiled for job in jobs)
            and all(job.movable and job.may_share and job.restarts < most_restarts for job in jobs)
            and all(job.floor.compute == 1 and job.floor.admits(gpu.model, gpu.model.whole) for job in jobs)
        )

    def _continue(self, gpu: Gpu, jobs: Sequence[Job], phase: dict[str, Any]) -> dict[str, Any]:
        now_s, cap = self._builder.snapshot.now_s, min(job.place.cap for job in jobs if job.place)
        if phase.get("cap") != cap:
            phase = {"jobs": phase.get("jobs"), "cap": cap, "until_s": now_s + self._rules.horizon_s}
        is_possible = cap in CAPS and gpu.model.allows_mps_caps and not gpu.blocked
        has_failed = not is_possible or phase["jobs"] != len(jobs) or now_s > phase["until_s"]
        if not (gpu.open and all(job.movable for job in jobs) and (has_failed or all(job.sampled for job in jobs))):
            return phase
        if not has_failed and cap != CAPS[-1]:
            next_cap = CAPS[CAPS.index(cap) + 1]
            steps = [(job, replace(job.place, cap=next_cap)) for job in jobs if job.place]
            self._move(steps, "the job is to be profiled at the next MPS cap")
        else:
            reason = "the job's MPS profiling was cut short" if has_failed else _PROFILED
            self._move(self._best_layout(gpu) or [(job, None) for job in jobs], reason)
        return phase
