"""Turns the comparison of today, a fixed split and one pool into a recommendation."""

from statistics import mean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.pool_search import RESIZABLE, Compared, PoolComparison
from slurm_miso.simulator.advice.site import SiteWorkload
from slurm_miso.simulator.advice.verdict import SMALL_SHARE, WORTHWHILE, Advice, AdviceRow, warnings_for
from slurm_miso.simulator.whole_site.inputs import ASSUMED_LIMITS

# `python -m tests.benchmarks.advise error` measures the error.
ESTIMATED = (
    "Rows marked 'estimate' come from a quick model of the planner, not from the planner itself. "
    "On stretches of Philly's log, its mean JCT was from 5% below to 26% above the planner's. "
    "--replay runs the planner, which can take hours; --jobs N limits it to a stretch."
)
_RESIZABLE = (
    "A resizable job saves and resumes under `slurm-miso run`. Any other is pinned to the slice on which it starts, "
    "which is at least half a GPU unless its recorded memory and use show that less will do. "
    "Every job that could use a slice is assumed to ask for one. Routing gives far fewer jobs one: see --watched."
)
_ROUTED = (
    "A resizable job asks for a slice, and saves and resumes under `slurm-miso run`. Any other job is unchanged: "
    "it gets a slice only if `slurm-miso watched` says that routing would give it one, and is as slow there as its "
    "use of the GPU allows."
)
_CURVES = (
    "The history has no speeds on slices, so each job draws a curve from the profiles. With no recorded memory, it "
    "needs what that curve's workload needed. The cautious row draws from the third of the curves that slow down "
    "most, and assumes half a GPU of memory; the hopeful row draws from the third that slow down least."
)


def pool_advice(site: SiteWorkload, found: PoolComparison) -> Advice:
    shares, today = site.shares(), found.today.figures
    share = shares.pop("")
    waits_s = [job.wait_s for job in site.replayed if job.id in site.scored and job.wait_s is not None]
    obstacle = _why_little_gain(site, found, share, waits_s)
    rows = [_row(it, found) for it in (found.today, *found.splits.values(), *found.pools.values())]
    is_estimated = any(it.method == "estimate" for it in rows)
    choice = "none" if obstacle else "split" if _split_does_better(found) else "pool"
    split = found.splits.get("half")
    return Advice(
        headline=f"There is little to gain from slurm-miso: {obstacle}."
        if obstacle
        else _recommendation(site, found, choice, "Estimated" if is_estimated else "Replayed"),
        little_to_gain=bool(obstacle),
        hand_over_gpus=split.case.site.dedicated if split and not obstacle and _gains(split, found.today) else 0,
        gpus=site.gpus,
        gpu_model=site.model.name,
        jobs=len(site.history),
        replayed_jobs=len(site.scored),
        sliceable_share=share,
        sliceable_share_recorded=site.confirmed_share(),
        whole_gpu_shares=shares,
        recorded_mean_wait_s=mean(waits_s) if waits_s else None,
        rows=rows,
        sizes_tried=[_row(it, found, "split") for it in found.splits_tried],
        assumptions=_assumptions(site, found, is_estimated=is_estimated),
        notes=[
            *site.notes,
            *["No fixed split is possible, as the largest job needs every GPU."] * bool(found.pools and not split),
            *warnings_for(site, today.mean_wait_s, today.mean_jct_s, waits_s),
        ],
        recommendation=choice,
        method="estimate" if is_estimated else "replay",
        gpus_per_node=site.gpus_per_node,
        other_assumptions=[_row(it, found, f"one pool, {name}") for name, it in found.other_assumptions.items()],
        jobs_with_mean_use=sum(job.mean_use is not None for job in site.history),
    )


def _assumptions(site: SiteWorkload, found: PoolComparison, *, is_estimated: bool) -> list[str]:
    assumptions = [ESTIMATED] if is_estimated else []
    if found.pools:
        assumptions.append(_ROUTED if found.pools["none"].case.routed else _RESIZABLE)
    if found.other_assumptions:
        assumptions.append(_CURVES)
    if any(job.limit_s is None for job in site.replayed):
        assumptions.append(ASSUMED_LIMITS)
    return assumptions


def label_of(run: Compared) -> str:
    return {"today": "today", "split": "best fixed split", "pool": "one pool"}[run.case.sharing]


def _row(run: Compared, found: PoolComparison, label: str = "") -> AdviceRow:
    case, it, today = run.case, run.figures, found.today.figures
    resizable = None if case.sharing == "today" else case.site.resizable
    scored = [job.gpus for job in case.jobs if job.is_scored]
    return AdviceRow(
        name=(label or label_of(run)) + (f", {resizable} resizable" if resizable else ""),
        gpus_handed_over=case.site.dedicated,
        mean_wait_s=it.mean_wait_s,
        mean_jct_s=it.mean_jct_s,
        p99_jct_s=it.p99_jct_s,
        gpu_hours=it.gpu_hours,
        gpu_hours_freed=today.gpu_hours - it.gpu_hours,
        jct_change=it.mean_jct_s / today.mean_jct_s - 1,
        sharing=case.sharing,
        resizable=resizable,
        method="replay" if case.is_exact else "estimate",
        one_gpu_jct_s=it.small_jct_s if min(scored) == 1 else None,
        multi_gpu_wait_s=it.large_wait_s if max(scored) > 1 else None,
        restarts_per_job=it.restarts_per_job,
    )


def _gains(run: Compared, over: Compared) -> bool:
    return run.figures.mean_jct_s <= (1 - WORTHWHILE) * over.figures.mean_jct_s


def _is_fair(run: Compared, today: Compared) -> bool:
    """A split can shorten the mean by starving the few large jobs, which no site would accept."""
    allowed_s = (1 + WORTHWHILE) * today.figures.large_wait_s + WORTHWHILE * today.figures.mean_jct_s
    return run.figures.large_wait_s <= allowed_s


def _split_does_better(found: PoolComparison) -> bool:
    split = found.splits.get("half")
    return bool(split and _gains(split, found.pools["half"]) and _is_worthwhile(split, found))


def _is_worthwhile(split: Compared, found: PoolComparison) -> bool:
    return _gains(split, found.today) and _is_fair(split, found.today)


def _why_little_gain(site: SiteWorkload, found: PoolComparison, share: float, waits_s: list[float]) -> str:
    today = found.today.figures
    if share < SMALL_SHARE:
        return f"only {share:.1%} of the GPU time could use a slice"
    if not found.pools:
        return "no job in this period could use a slice"
    if today.mean_wait_s < WORTHWHILE * today.mean_jct_s:
        no_queue = f"on {counted(site.gpus, 'GPU')} these jobs hardly wait, and a slice is no faster than a whole GPU"
        if not waits_s:
            return f"{no_queue}. The history records no waits, so make sure that --gpus gives the cluster's real size"
        if mean(waits_s) >= WORTHWHILE * today.mean_jct_s:
            return f"{no_queue}. However, the history shows a mean wait of {mean(waits_s):,.0f} s, so check --gpus"
        return no_queue
    if _split_does_better(found) or any(_gains(it, found.today) for it in found.pools.values()):
        return ""
    best = min(found.pools.values(), key=lambda it: it.figures.mean_jct_s)
    return f"in one pool, the mean job completion time at best {_change(best, found)}"


def _change(run: Compared, found: PoolComparison) -> str:
    change = run.figures.mean_jct_s / found.today.figures.mean_jct_s - 1
    return f"{'falls' if change < 0 else 'rises'} by {abs(change):.0%}" if abs(change) >= 0.005 else "stays the same"


def _recommendation(site: SiteWorkload, found: PoolComparison, choice: str, how: str) -> str:
    runs = found.splits if choice == "split" else found.pools
    none, half, every = (_change(runs[it], found) for it in RESIZABLE)
    figures = (
        f"{how} over {counted(len(site.scored), 'job')}, the mean job completion time {none} if no one-GPU job "
        f"can be resized, {half} if half can, and {every} if all can."
    )
    if _gains(runs["none"], runs["all"]):
        restart_s = runs["all"].case.site.setup.restart_cost_s
        figures += f" Resizing does not pay here, with restarts of {restart_s:g} s (--restart-cost)."
    if choice == "split":
        return (
            f"Dedicate {runs['half'].case.site.dedicated:,} of {counted(site.gpus, 'GPU')} to slices. {figures} "
            f"In one pool, with half, it {_change(found.pools['half'], found)}."
        )
    sentences = [f"Run the {counted(site.gpus, 'GPU')} as one pool.", figures]
    if cautious := found.other_assumptions.get("cautious"):
        sentences.append(f"With half, and cautious assumptions, it {_change(cautious, found)}.")
    if (split := found.splits.get("half")) and _gains(split, runs["half"]) and not _is_fair(split, found.today):
        sentences.append("A fixed split has a lower mean, but jobs of several GPUs would wait longer than today.")
    return " ".join(sentences)
