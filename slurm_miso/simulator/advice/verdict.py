"""Turns the results of the replays into a recommendation, with its figures and warnings."""

from dataclasses import dataclass, field
from statistics import mean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.search import Evaluated, SearchResults
from slurm_miso.simulator.advice.site import SiteWorkload
from slurm_miso.simulator.advice.trials import ADAPTIVE, STATIC, ReplayResult

WORTHWHILE = 0.05  # the smallest fall in mean JCT that counts as a gain
SMALL_SHARE = 0.05  # the least share of GPU time on slices that is worth a recommendation
_OVERLOADED = 0.75  # the share of JCT spent waiting above which the cluster counts as overloaded
_FEW_JOBS = 100


@dataclass(frozen=True)
class AdviceRow:
    name: str
    gpus_handed_over: int
    mean_wait_s: float
    mean_jct_s: float
    p99_jct_s: float
    gpu_hours: float
    gpu_hours_freed: float
    jct_change: float  # against today; below 0 is better
    # The rest is None under --static.
    sharing: str | None = None  # "today", "split" or "pool"
    resizable: str | None = None  # "none", "half" or "all" of the one-GPU jobs
    method: str | None = None  # "replay" or "estimate"
    one_gpu_jct_s: float | None = None
    multi_gpu_wait_s: float | None = None
    restarts_per_job: float | None = None


@dataclass(frozen=True)
class Advice:
    headline: str
    little_to_gain: bool
    hand_over_gpus: int
    gpus: int
    gpu_model: str
    jobs: int
    replayed_jobs: int
    sliceable_share: float  # the share of GPU time that could use a slice
    sliceable_share_recorded: float  # the part that recorded memory use or a recorded slice confirms
    whole_gpu_shares: dict[str, float]
    recorded_mean_wait_s: float | None
    rows: list[AdviceRow]
    sizes_tried: list[AdviceRow]
    assumptions: list[str]
    notes: list[str]
    recommendation: str | None = None  # "pool", "split" or "none"
    method: str = "replay"  # "estimate" if any of `rows` is one
    gpus_per_node: int | None = None
    other_assumptions: list[AdviceRow] = field(default_factory=list)
    jobs_with_mean_use: int = 0


def name_of(evaluated: Evaluated) -> str:
    case = evaluated[0]
    if case.policy == ADAPTIVE:
        return f"slurm-miso, {case.scenario.name}"
    if case.policy == STATIC:
        return f"best static, {'+'.join(map(str, case.layout))}"
    return "set apart, not cut" if case.mig_gpus else "today"


def advise(site: SiteWorkload, found: SearchResults) -> Advice:
    shares, today = site.shares(), found.today[1]
    share = shares.pop("")
    waits_s = [job.wait_s for job in site.replayed if job.id in site.scored and job.wait_s is not None]
    obstacle = _why_little_gain(site, found, share, mean(waits_s or [0.0]))
    verdict = f"There is little to gain from slurm-miso: {obstacle}." if obstacle else _recommendation(site, found)
    shown = [it for it in (found.today, found.split_only, found.static, *found.scenarios) if it]
    return Advice(
        headline=" ".join([verdict, *_static_recommendation(found)]),
        little_to_gain=bool(obstacle),
        hand_over_gpus=found.middle[0].mig_gpus if found.middle and not obstacle else 0,
        gpus=site.gpus,
        gpu_model=site.model.name,
        jobs=len(site.history),
        replayed_jobs=len(site.scored),
        sliceable_share=share,
        sliceable_share_recorded=site.confirmed_share(),
        whole_gpu_shares=shares,
        recorded_mean_wait_s=mean(waits_s) if waits_s else None,
        rows=[_row(it, today) for it in shown],
        sizes_tried=[_row(it, today) for it in found.sizes],
        assumptions=[_describe_scenario(it) for it in found.scenarios],
        notes=[*site.notes, *warnings_for(site, today.mean_wait_s, today.mean_jct_s, waits_s)],
    )


def _row(evaluated: Evaluated, today: ReplayResult) -> AdviceRow:
    case, it = evaluated
    figures = it.mean_wait_s, it.mean_jct_s, it.p99_jct_s, it.gpu_hours, today.gpu_hours - it.gpu_hours
    return AdviceRow(name_of(evaluated), case.mig_gpus, *figures, it.mean_jct_s / today.mean_jct_s - 1)


def _why_little_gain(site: SiteWorkload, found: SearchResults, share: float, recorded_wait_s: float) -> str:
    today = found.today[1]
    if share < SMALL_SHARE:
        return f"only {share:.1%} of the GPU time could use a slice"
    if not found.middle or not found.split_only:
        if all(map(site.whole_gpu_reason, site.replayed)):
            return "no job in the replayed period could use a slice"
        return "the largest job needs every GPU, so none can be given to slurm-miso"
    if today.mean_wait_s < WORTHWHILE * today.mean_jct_s:
        no_queue = f"on {counted(site.gpus, 'GPU')} these jobs hardly wait, and a slice is no faster than a whole GPU"
        if recorded_wait_s < WORTHWHILE * today.mean_jct_s:
            return no_queue
        return f"{no_queue}. However, the history shows a mean wait of {recorded_wait_s:,.0f} s, so check --gpus"
    if found.middle[1].mean_jct_s > (1 - WORTHWHILE) * today.mean_jct_s:
        return f"at best, mean completion time {_describe_change(found.middle[1], today)} under the middle assumptions"
    if found.middle[1].mean_jct_s > (1 - WORTHWHILE) * found.split_only[1].mean_jct_s:
        return "reserving some whole GPUs for single-GPU jobs would do about as well"
    return ""


def _describe_change(it: ReplayResult, today: ReplayResult) -> str:
    change = it.mean_jct_s / today.mean_jct_s - 1
    return f"{'falls' if change < 0 else 'rises'} by {abs(change):.0%}"


def _recommendation(site: SiteWorkload, found: SearchResults) -> str:
    cautious, middle, hopeful = (_describe_change(it, found.today[1]) for _, it in found.scenarios)
    return (
        f"Hand over {found.scenarios[1][0].mig_gpus:,} of {counted(site.gpus, 'GPU')} to slurm-miso. "
        f"In the replay, the mean job completion time {middle}. "
        f"It {cautious} under the cautious assumptions, and {hopeful} under the hopeful ones."
    )


def _describe_scenario(evaluated: Evaluated) -> str:
    it = evaluated[0].scenario
    curves = {
        "steep": "the third of the measured workloads that slow down most on a slice",
        "flat": "the third of the measured workloads that slow down least on a slice",
    }
    memory = "half a GPU" if it.assumptions.memory == "half" else "as much as its assigned workload"
    return (
        f"{it.name.capitalize()} assumptions: "
        f"job speeds are drawn from {curves.get(it.assumptions.curves, 'all the measured workloads')}; "
        f"{it.checkpointing:.0%} of jobs can checkpoint; a job with no recorded memory needs {memory}."
    )


def _static_recommendation(found: SearchResults) -> list[str]:
    if not found.static or not found.middle:
        return []
    best_other_s = min(found.today[1].mean_jct_s, found.middle[1].mean_jct_s)
    is_best = found.static[1].mean_jct_s < (1 - WORTHWHILE) * best_other_s
    case, result = found.static
    partition = f"A static partition of {counted(case.mig_gpus, 'GPU')}, cut {'+'.join(map(str, case.layout))},"
    return [f"{partition} does better here: mean completion time {_describe_change(result, found.today[1])}."] * is_best


def warnings_for(site: SiteWorkload, wait_s: float, jct_s: float, waits_s: list[float]) -> list[str]:
    """From the means of the replay of today, and the waits that the history records."""
    warnings = []
    if len(site.scored) < _FEW_JOBS:
        warnings.append(f"The replay has only {counted(len(site.scored), 'job')}. Export a few weeks of history.")
    if wait_s > _OVERLOADED * jct_s:
        warnings.append(
            f"In the replay of today, jobs spend {wait_s / jct_s:.0%} of their time waiting. "
            "On such an overloaded cluster, a little more capacity shortens waits greatly. Real users would respond "
            "by submitting more jobs, so expect a smaller gain."
        )
    if waits_s and abs(mean(waits_s) - wait_s) > max(60.0, min(mean(waits_s), wait_s)):
        warnings.append(
            f"The mean wait of these jobs is {mean(waits_s):,.0f} s in the history, but {wait_s:,.0f} s in "
            "the replay of today. The replay ignores limits, dependencies, priorities and CPUs, so its relative "
            "changes are more reliable than its absolute times. Also check --gpus."
        )
    return warnings


def describe_shares(advice: Advice) -> str:
    others = "; ".join(f"{share:.0%} is in jobs that {reason}" for reason, share in advice.whole_gpu_shares.items())
    return (
        f"At most {advice.sliceable_share:.0%} of the GPU time could use a slice. "
        f"Recorded memory use or slices confirm this for {advice.sliceable_share_recorded:.0%} of the GPU time."
    ) + (f" The rest needs whole GPUs: {others}." if others else "")
