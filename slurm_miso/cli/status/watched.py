"""Sums watched runs by user and kind of job: what would have fitted a slice, and the GPU time that it frees."""

import pwd
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

from slurm_miso.model.watched import WatchedRun
from slurm_miso.policies.speed import fit

MIN_SAMPLES = 3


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
    freed_gpu_hours: float


@dataclass(frozen=True)
class _Fit:
    profile: str
    memory_mib: int
    compute: int
    freed_s: float


def grouped(runs: Sequence[WatchedRun], by: str, max_slowdown: float) -> list[WatchedGroup]:
    """`by` is "kind", "user" or "job". The groups that free most come first."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.uid, {"kind": run.kind, "job": run.job_id}.get(by)].append(run)
    rows = (summed(members, max_slowdown, user_name(uid), kind) for (uid, kind), members in groups.items())
    return sorted(rows, key=lambda row: (-row.freed_gpu_hours, -row.gpu_hours))


def summed(
    runs: Sequence[WatchedRun], max_slowdown: float, user: str | None = None, kind: str | None = None
) -> WatchedGroup:
    jobs = defaultdict(list)
    for run in runs:
        jobs[run.uid, run.job_id].append(run)
    fits = [found for own in jobs.values() if (found := _fit(own, max_slowdown))]
    largest = max(fits, key=lambda it: (it.memory_mib, it.compute), default=None)
    return WatchedGroup(
        user,
        kind,
        jobs=len(jobs),
        gpu_hours=round(sum(run.elapsed_s * run.sm_share for run in runs) / 3600, 6),
        peak_mib=max((run.peak_mib for run in runs), default=0),
        use=_mean_use(runs),
        fitting_jobs=len(fits),
        fits=largest.profile if largest else None,
        freed_gpu_hours=round(sum(it.freed_s for it in fits) / 3600, 6),
    )


def _fit(runs: Sequence[WatchedRun], max_slowdown: float) -> _Fit | None:
    """For one job. The time that it would have lost on the slice is taken off what it frees."""
    whole = [run for run in runs if fit.model_of(run)]
    model, use = fit.model_of(whole[-1]) if whole else None, _mean_use(whole)
    if not model or use is None or sum(run.samples for run in whole) < MIN_SAMPLES:
        return None
    size = fit.smallest_fit(model, max(run.peak_mib for run in runs), use, max_slowdown)
    freed = 1 - fit.fraction_taken(model, size) * fit.worst_slowdown(use, model.share(size))
    if freed <= 0:
        return None
    return _Fit(size.name, size.memory_mib, size.compute, freed * sum(run.elapsed_s for run in whole))


def _mean_use(runs: Iterable[WatchedRun]) -> float | None:
    timed = [(run.use, run.elapsed_s) for run in runs if run.use is not None and run.elapsed_s]
    return round(sum(use * it for use, it in timed) / sum(it for _, it in timed), 4) if timed else None


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)
