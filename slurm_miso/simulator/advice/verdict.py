"""Turns the replays into advice, with its figures, assumptions and warnings."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice import headline
from slurm_miso.simulator.advice.search import Findings, Outcome
from slurm_miso.simulator.advice.site import SiteWorkload
from slurm_miso.simulator.advice.stretches import LONGEST_QUEUE, Stretch
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site.inputs import notes_on_limits

_OVERLOADED = 0.75  # the share of JCT spent waiting above which the cluster counts as overloaded
_FEW_JOBS = 100
_NAMES = {
    "today": "today",
    "routed": "unchanged jobs",
    "pool": "one pool",
    "split": "best fixed split",
    "apart": "set apart, not cut",
    "static": "best static",
}
_ROWS = (
    "Unchanged jobs ask for whole GPUs, and the daemon's own router gives one a slice once five of its kind have shown "
    "that one will do. In the other rows, every job that could use a slice asks for one. A resizable job can save "
    "and resume on another slice. Any other keeps the slice on which it starts."
)
_CURVES = (
    "The history has no speeds on slices, so each kind of job draws a measured workload's. With no recorded memory, it "
    "needs what that workload needed. The cautious rows draw from the third that slow down most, and assume half a "
    "GPU of memory; the hopeful rows draw from the third that slow down least."
)
_IMPLIED_USE = (
    "On this GPU, routing judges a kind by how busy it keeps a whole GPU. Where that is not recorded, it is assumed to "
    "be as low as the job's speeds allow. Many programs keep a GPU busier, and get no slice: --watched measures it."
)
_NOT_ON_HARDWARE = (
    "slurm-miso has not run on a GPU yet. It is tested on real Slurm, with an emulated driver.",
    "All figures are simulated, and no prediction has been checked against a cluster with MIG.",
    "Cutting a slice, and borrowing or returning a GPU, are assumed to take no time.",
)
_WORK_RATE = "Routing takes a job's speed from the GPU's activity counters. That they follow it has not been measured."


@dataclass(frozen=True)
class AdviceRow:
    name: str
    sharing: str
    resizable: str | None  # "none", "half" or "all" of the one-GPU jobs
    gpus_handed_over: int
    mean_wait_s: float
    mean_jct_s: float
    p99_jct_s: float
    one_gpu_jct_s: float | None
    multi_gpu_wait_s: float | None
    restarts_per_job: float
    gpu_hours: float
    gpu_hours_freed: float
    jct_change: float  # against today; below 0 is better
    jct_changes: list[float]  # the same for each stretch
    method: str = "replay"


@dataclass(frozen=True)
class Period:
    first_day: str  # of the submissions; an ISO date, or "day 1" if the history has none
    last_day: str
    jobs: int

    def __str__(self) -> str:
        return self.first_day if self.first_day == self.last_day else f"{self.first_day} to {self.last_day}"


@dataclass(frozen=True)
class Advice:
    headline: str
    findings: list[str]  # the sentences of the headline
    recommendation: str  # "pool", "split" or "none"
    little_to_gain: bool
    hand_over_gpus: int
    gpus: int
    gpu_model: str
    gpus_per_node: int
    cpus_per_node: int | None
    ram_mib_per_node: int | None
    period: Period
    stretches: list[Period]
    jobs: int
    replayed_jobs: int
    jobs_with_mean_use: int
    sliceable_share: float  # the share of GPU time that could use a slice
    sliceable_share_recorded: float  # the part that recorded memory use or a recorded slice confirms
    whole_gpu_shares: dict[str, float]
    recorded_mean_wait_s: float | None
    rows: list[AdviceRow]
    other_assumptions: list[AdviceRow]
    sizes_tried: list[AdviceRow]
    assumptions: list[str]
    notes: list[str]
    not_on_hardware: list[str]
    method: str = "replay"


def advise(site: SiteWorkload, stretches: Sequence[Stretch], found: Findings) -> Advice:
    shares = site.shares()
    share = shares.pop("")
    jobs = [job for stretch in stretches for job in stretch.scored]
    waits_s = [job.wait_s for job in jobs if job.wait_s is not None]
    recorded_wait_s = fmean(waits_s) if waits_s else None
    choice, findings = headline.Verdict(site, found, jobs, share, recorded_wait_s).recommendation()
    split = found.splits.get("half")
    shown = found.today, found.routed, *found.splits.values(), *found.pools.values(), *found.static
    return Advice(
        headline=" ".join(findings),
        findings=findings,
        recommendation=choice,
        little_to_gain=choice == "none",
        hand_over_gpus=split.arrangement.dedicated
        if split and choice != "none" and headline.gains(split, found.today)
        else 0,
        gpus=site.gpus,
        gpu_model=site.model.name,
        gpus_per_node=site.gpus_per_node,
        cpus_per_node=site.node_size.cpus or None,
        ram_mib_per_node=site.node_size.ram_mib or None,
        period=_period(site, Stretch(site.history)),
        stretches=[_period(site, it) for it in stretches],
        jobs=len(site.history),
        replayed_jobs=len(jobs),
        jobs_with_mean_use=sum(job.mean_use is not None for job in site.history),
        sliceable_share=share,
        sliceable_share_recorded=site.confirmed_share(),
        whole_gpu_shares=shares,
        recorded_mean_wait_s=recorded_wait_s,
        rows=[_row(it, found.today, jobs) for it in shown if it],
        other_assumptions=[_row(it, found.baseline(it), jobs) for it in found.variants],
        sizes_tried=[_row(it, found.today, jobs, "split") for it in found.splits_tried],
        assumptions=_assumptions(site, found, jobs),
        notes=[*_coverage(site, stretches), *site.notes, *_warnings(found, recorded_wait_s)],
        not_on_hardware=[*_NOT_ON_HARDWARE, _WORK_RATE] if site.gives_work_rate else [*_NOT_ON_HARDWARE],
    )


def name_of(outcome: Outcome, label: str = "") -> str:
    how = outcome.arrangement
    parts = label or _NAMES[how.sharing], "+".join(map(str, how.layout)), how.variant
    name = ", ".join(filter(None, parts))
    return f"{name}, {how.resizable} resizable" if how.resizable else name


def describe_shares(advice: Advice) -> str:
    others = "; ".join(f"{share:.0%} is in jobs that {reason}" for reason, share in advice.whole_gpu_shares.items())
    return (
        f"At most {advice.sliceable_share:.0%} of the GPU time could use a slice. "
        f"Recorded memory use or slices confirm this for {advice.sliceable_share_recorded:.0%} of the GPU time."
    ) + (f" The rest needs whole GPUs: {others}." if others else "")


def _period(site: SiteWorkload, stretch: Stretch) -> Period:
    first, last = (site.day(stretch.origin_s + stretch.scored[at].submit_s) for at in (0, -1))
    return Period(first, last, len(stretch.scored))


def _row(outcome: Outcome, today: Outcome, jobs: Sequence[TraceRecord], label: str = "") -> AdviceRow:
    how, it = outcome.arrangement, outcome.figures
    return AdviceRow(
        name=name_of(outcome, label),
        sharing=how.sharing,
        resizable=how.resizable,
        gpus_handed_over=how.dedicated,
        mean_wait_s=it.mean_wait_s,
        mean_jct_s=it.mean_jct_s,
        p99_jct_s=it.p99_jct_s,
        one_gpu_jct_s=it.small_jct_s if any(job.gpus == 1 for job in jobs) else None,
        multi_gpu_wait_s=it.large_wait_s if any(job.gpus > 1 for job in jobs) else None,
        restarts_per_job=it.restarts_per_job,
        gpu_hours=it.gpu_hours,
        gpu_hours_freed=today.figures.gpu_hours - it.gpu_hours,
        jct_change=headline.jct_change(outcome, today),
        jct_changes=headline.jct_changes(outcome, today),
    )


def _assumptions(site: SiteWorkload, found: Findings, jobs: Sequence[TraceRecord]) -> list[str]:
    assumptions = []
    if found.routed:
        assumptions += [_ROWS, site.kinds.value]
        if not site.names_curves:
            assumptions.append(_CURVES)
        if site.must_guess_use(jobs):
            assumptions.append(_IMPLIED_USE)
    return assumptions + notes_on_limits(jobs)


def _coverage(site: SiteWorkload, stretches: Sequence[Stretch]) -> list[str]:
    count = sum(len(it.scored) for it in stretches)
    if count == len(site.history):
        return []
    which = "one stretch (see --jobs and --busyness)"
    if len(stretches) > 1:
        which = f"{len(stretches)} stretches, from quiet to busy, and a range is that of the stretches"
    notes = [
        f"The figures cover {count:,} of {len(site.history):,} jobs, in {which}. A stretch begins with today's running "
        "and waiting jobs, so it misses a gain that builds up over longer. --replay replays all of the history."
    ]
    if any(it.is_queue_cut for it in stretches):
        notes.append(f"A stretch began with over {LONGEST_QUEUE:,} waiting jobs, and only the latest so many are kept.")
    return notes


def _warnings(found: Findings, recorded_s: float | None) -> list[str]:
    today, warnings = found.today.figures, []
    wait_s = today.mean_wait_s
    if found.pools and not found.splits:
        warnings.append("No fixed split is possible, as the largest job needs every GPU.")
    if today.jobs < _FEW_JOBS:
        warnings.append(f"The replay has only {counted(today.jobs, 'job')}. Export a few weeks of history.")
    if wait_s > _OVERLOADED * today.mean_jct_s:
        warnings.append(
            f"In the replay of today, jobs spend {wait_s / today.mean_jct_s:.0%} of their time waiting. "
            "On such an overloaded cluster, a little more capacity shortens waits greatly. Real users would respond "
            "by submitting more jobs, so expect a smaller gain."
        )
    if recorded_s is not None and abs(recorded_s - wait_s) > max(60.0, min(recorded_s, wait_s)):
        warnings.append(
            f"The mean wait of these jobs is {recorded_s:,.0f} s in the history, but {wait_s:,.0f} s in "
            "the replay of today. The replay ignores limits, dependencies and priorities, so its relative "
            "changes are more reliable than its absolute times. Also check --gpus."
        )
    return warnings
