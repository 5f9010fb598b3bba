"""Sums watched runs: what routing would free, what owners could free by asking for a slice, and what lies idle."""

import pwd
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from slurm_miso.model.geometry import Profile
from slurm_miso.model.watched import WatchedRun
from slurm_miso.policies.routing.hindsight import Outcome, Sliced
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.speed import fit

MIN_SAMPLES = 3

Outcomes = Mapping[WatchedRun, Outcome]


@dataclass(frozen=True)
class HeldBack:
    """The jobs that one rule keeps on whole GPUs. The words are for the latest of them."""

    rule: Rule
    jobs: int
    gpu_hours: float
    why: str
    remedy: str


@dataclass(frozen=True)
class WatchedGroup:
    user: str | None  # None in the total
    kind: str | None  # None where kinds are summed; the job's id in a list of jobs
    jobs: int
    gpu_hours: float  # time on a slice counts as that share of a GPU
    peak_mib: int
    use: float | None
    fitting_jobs: int  # those that had a whole GPU, and would have fitted a slice
    fits: str | None  # the slice that would hold any of the fitting jobs
    routed_jobs: int  # those that routing started on a slice or would have, with its trials
    freed_gpu_hours: float  # by routing
    by_asking_gpu_hours: float  # what the other fitting jobs would free if they asked for their slice
    idle_gpu_hours: float
    interactive_idle_gpu_hours: float  # the part of that which notebooks, `srun` and `salloc` held
    held_back: list[HeldBack]  # most GPU-hours first


@dataclass(frozen=True)
class _Fit:
    size: Profile
    freed_s: float


def grouped(runs: Sequence[WatchedRun], outcomes: Outcomes, by: str, max_slowdown: float) -> list[WatchedGroup]:
    """`by` is "kind", "user" or "job". The groups that free most come first."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.uid, {"kind": run.kind, "job": run.job_id}.get(by)].append(run)
    rows = (summed(members, outcomes, max_slowdown, user_name(uid), kind) for (uid, kind), members in groups.items())
    return sorted(rows, key=lambda row: (-row.freed_gpu_hours, -row.by_asking_gpu_hours, -row.gpu_hours))


def summed(
    runs: Sequence[WatchedRun],
    outcomes: Outcomes,
    max_slowdown: float,
    user: str | None = None,
    kind: str | None = None,
) -> WatchedGroup:
    jobs = defaultdict(list)
    for run in runs:
        jobs[run.uid, run.job_id].append(run)
    fits = {job: found for job, own in jobs.items() if (found := _fit(own, max_slowdown))}
    largest = max((it.size for it in fits.values()), key=lambda size: size.compute, default=None)
    sliced = {(run.uid, run.job_id): it for run in runs if isinstance(it := outcomes.get(run), Sliced)}
    return WatchedGroup(
        user,
        kind,
        jobs=len(jobs),
        gpu_hours=_hours(run.elapsed_s * run.sm_share for run in runs),
        peak_mib=max((run.peak_mib for run in runs), default=0),
        use=_mean_use(runs),
        fitting_jobs=len(fits),
        fits=largest.name if largest else None,
        routed_jobs=len(sliced.keys() | {(run.uid, run.job_id) for run in runs if run.routed_kind}),
        freed_gpu_hours=_hours(it.freed_s for it in sliced.values()),
        by_asking_gpu_hours=_hours(it.freed_s for job, it in fits.items() if job not in sliced),
        idle_gpu_hours=_hours((run.idle_s or 0) * run.sm_share for run in runs),
        interactive_idle_gpu_hours=_hours((run.idle_s or 0) * run.sm_share for run in runs if run.is_interactive),
        held_back=_held_back(runs, outcomes),
    )


def _held_back(runs: Sequence[WatchedRun], outcomes: Outcomes) -> list[HeldBack]:
    by_rule: defaultdict[Rule, dict[WatchedRun, Refusal]] = defaultdict(dict)
    for run in runs:
        if isinstance(refusal := outcomes.get(run), Refusal):
            by_rule[refusal.rule][run] = refusal
    found = []
    for rule, refusals in by_rule.items():
        example = refusals[max(refusals, key=lambda run: run.began_s)]
        jobs, gpu_hours = len({run.job_id for run in refusals}), _hours(run.elapsed_s for run in refusals)
        found.append(HeldBack(rule, jobs, gpu_hours, example.why, example.remedy))
    return sorted(found, key=lambda it: -it.gpu_hours)


def _fit(runs: Sequence[WatchedRun], max_slowdown: float) -> _Fit | None:
    """For one job. The time that it would have lost on the slice is taken off what it frees."""
    whole = [run for run in runs if fit.model_of(run)]
    model, use = fit.model_of(whole[-1]) if whole else None, _mean_use(whole)
    if not model or use is None or sum(run.samples for run in whole) < MIN_SAMPLES:
        return None
    if any(run.needs_whole_gpu for run in runs):
        return None
    size = fit.smallest_fit(model, max(run.peak_mib for run in runs), use, max_slowdown)
    freed = 1 - fit.fraction_taken(model, size) * fit.worst_slowdown(use, model.share(size))
    return _Fit(size, freed * sum(run.elapsed_s for run in whole)) if freed > 0 else None


def _mean_use(runs: Iterable[WatchedRun]) -> float | None:
    timed = [(run.use, run.elapsed_s) for run in runs if run.use is not None and run.elapsed_s]
    return round(sum(use * it for use, it in timed) / sum(it for _, it in timed), 4) if timed else None


def _hours(seconds: Iterable[float]) -> float:
    return round(sum(seconds) / 3600, 6)


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
