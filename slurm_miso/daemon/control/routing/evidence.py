"""What the runs of a user's similar routed jobs have shown, and the least slice that this justifies."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from slurm_miso.model.history import Evidence, ObservedRun
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.model.watched import RunEnd, WatchedRun, kind_of
from slurm_miso.policies.speed import fit

_RUNS_KEPT = 8  # on each size
_MIN_SAMPLES = 2
_RUNS_AFTER_A_FAILURE = 5
_TIMING_NOISE_S = 4.0  # jobs that start together on a node delay one another
_SHARE_STEP = 0.001  # shares are rounded to four places
_NAME_CHARACTERS = 24


@dataclass(frozen=True)
class Finding:
    """With `why_whole`, the other fields mean nothing."""

    why_whole: str = ""
    memory_mib: int = 0
    sm_share: float = 0.0  # the least that is not known to slow such a job too much
    timed_share: float = 1.0  # the least on which such a job has been timed, and was fast enough


def ticket_name(name: str) -> str:
    """A job's name as the submit plugin writes it in the ticket."""
    return re.sub(rb"[^A-Za-z0-9_.-]", b"_", name.encode(errors="replace")[:_NAME_CHARACTERS]).decode()


def usual_use(runs: Iterable[WatchedRun]) -> dict[tuple[int, str], float]:
    """How busy each user's kinds of job kept a whole GPU, from runs outside MIG mode, where NVML can tell."""
    busy_s: defaultdict[tuple[int, str], float] = defaultdict(float)
    total_s: defaultdict[tuple[int, str], float] = defaultdict(float)
    for run in runs:
        if run.use is not None and run.elapsed_s:
            key = run.uid, kind_of(ticket_name(run.name))
            busy_s[key] += run.use * run.elapsed_s
            total_s[key] += run.elapsed_s
    return {key: busy_s[key] / total_s[key] for key in total_s}


def with_run(evidence: Evidence, run: WatchedRun) -> Evidence:
    """Adding a run a second time changes nothing."""
    evidence = replace(evidence, peak_mib=max(evidence.peak_mib, run.peak_mib))
    if run.sm_share < 1 and run.end is RunEnd.OUT_OF_MEMORY:
        return replace(evidence, outgrown_by=evidence.outgrown_by or run.job_id)
    if run.sm_share < 1 and run.end is RunEnd.FAILED:
        return replace(evidence, failed_s=max(evidence.failed_s, run.ended_s))
    # A run that resumed from a checkpoint says nothing of how long the whole job takes.
    if run.end is not RunEnd.COMPLETED or run.is_partial or run.samples < _MIN_SAMPLES or run.run:
        return evidence
    runs = sorted({*evidence.runs, ObservedRun(run.ended_s, run.sm_share, run.elapsed_s)})
    dropped = [it for it in runs if it.sm_share == run.sm_share][:-_RUNS_KEPT]
    return replace(evidence, runs=tuple(it for it in runs if it not in dropped))


def finding(evidence: Evidence, use: float | None, max_slowdown: float) -> Finding:
    """`use` is that of the user's jobs of the same name, from before they were routed."""
    if evidence.outgrown_by:
        return Finding(f"job {evidence.outgrown_by}, a similar one, ran out of GPU memory on a slice")
    whole = [it for it in evidence.runs if it.sm_share >= 1]
    if not whole:
        return Finding("no similar job has been watched to its end on one yet")
    if evidence.failed_s and sum(it.ended_s > evidence.failed_s for it in whole) < _RUNS_AFTER_A_FAILURE:
        return Finding("a similar job has recently failed on a slice")
    usual_s = median(it.elapsed_s for it in whole)
    least, fast_enough = fit.least_sm_share(use or 0.0, max_slowdown), [1.0]
    for share in {it.sm_share for it in evidence.runs if it.sm_share < 1}:
        elapsed_s = median(it.elapsed_s for it in evidence.runs if it.sm_share == share)
        if elapsed_s <= max_slowdown * usual_s + _TIMING_NOISE_S:
            fast_enough.append(share)
        else:
            implied_use = min(1.0, (elapsed_s / max(usual_s, 1.0) - 1) / (1 / share - 1))
            least = max(least, share + _SHARE_STEP, fit.least_sm_share(max(0.0, implied_use), max_slowdown))
    least = min(least, 1.0)
    timed = min(share for share in fast_enough if share >= least)
    return Finding("", memory_needed_mib(evidence.peak_mib, False), least, timed - _SHARE_STEP * (timed < 1))
