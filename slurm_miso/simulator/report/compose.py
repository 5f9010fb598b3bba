"""The reports of `advise`, `compare` and `sweep`."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import mean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.headline import percent_range
from slurm_miso.simulator.advice.search import Findings, Search
from slurm_miso.simulator.advice.site import SiteWorkload, gpu_seconds
from slurm_miso.simulator.advice.verdict import Advice, AdviceRow, describe_shares, name_of
from slurm_miso.simulator.cases import Result
from slurm_miso.simulator.report.content import ReportContent, Table, duration, table_of, time_columns
from slurm_miso.simulator.schedule import PlotData

JCT_MEANING = "A job's completion time (JCT) is the time from its submission to its end."
CHANGE_MEANING = "Change is that of its mean, against today."
_SLICE_MEANING = "A slice is a part of a GPU, with memory of its own, that runs one job."
_LARGEST_JOBS = 10
_RELATIVE_LOAD = "Arrival rate, relative to the trace"
Curves = Mapping[str, Sequence[tuple[float, float]]]


def advice_title(advice: Advice) -> str:
    jobs = counted(advice.jobs, "job")
    if advice.replayed_jobs < advice.jobs:
        jobs = f"{advice.replayed_jobs:,} of {jobs}"
    return f"{jobs}, {advice.period}, on {advice.gpus:,} {advice.gpu_model}"


def advice_table(title: str, rows: Sequence[AdviceRow]) -> Table:
    def against_today(cell: Callable[[AdviceRow], str]) -> list[str]:
        return ["" if it.sharing == "today" else cell(it) for it in rows]

    digits = 0 if max((it.gpu_hours for it in rows), default=0) >= 100 else 1
    text = {
        "": [it.name.removesuffix(f", {it.resizable} resizable") for it in rows],
        "Resizable": [it.resizable or "" for it in rows],
    }
    times_s: dict[str, Sequence[float | None]] = {
        "Mean JCT": [it.mean_jct_s for it in rows],
        "p99 JCT": [it.p99_jct_s for it in rows],
        "Mean wait": [it.mean_wait_s for it in rows],
        "Multi-GPU wait": [it.multi_gpu_wait_s for it in rows],
    }
    numbers = {
        "Change": against_today(lambda it: _percent(it.jct_change)),
        "Range": against_today(lambda it: percent_range(it.jct_changes) if len(it.jct_changes) > 1 else ""),
        "GPU-hours freed": against_today(lambda it: f"{it.gpu_hours_freed:z,.{digits}f}"),
        **time_columns(times_s),
        "Dedicated GPUs": [f"{it.gpus_handed_over:,}" if it.gpus_handed_over else "" for it in rows],
    }
    return table_of(title, text, numbers)


def advice_report(search: Search, found: Findings, advice: Advice) -> ReportContent:
    at, by_load = search.plotted_stretch(found), search.jct_by_load(found)
    plotted = str(advice.stretches[at])
    if len(advice.stretches) > 1:
        plotted = f"the busiest stretch, {plotted}"
    tables = [
        advice_table(f"Results for jobs that take {advice.rows[0].gpu_hours:,.0f} GPU-hours today", advice.rows),
        advice_table("Under other assumptions", advice.other_assumptions),
    ]
    appendix = [
        _stretches(advice, found),
        advice_table("Each fixed split that was tried", advice.sizes_tried),
        _largest_jobs(search.site),
    ]
    return ReportContent(
        title=f"What MIG slices would gain: {search.site.path.name}, {advice_title(advice)}",
        headline=advice.findings[0],
        lead=[*advice.findings[1:], f"{_SLICE_MEANING} {describe_shares(advice)}", f"{JCT_MEANING} {CHANGE_MEANING}"],
        tables=[table for table in tables if table.rows],
        plot_data={plotted: {name_of(it): data for it in found.main if (data := it.results[at].plot_data)}},
        load_label=_RELATIVE_LOAD,
        jct_by_load={name_of(it): by_load[it.arrangement] for it in found.main},
        notes=[*advice.assumptions, *advice.notes],
        not_on_hardware=advice.not_on_hardware,
        appendix=[table for table in appendix if table.rows],
    )


def _percent(change: float) -> str:
    return f"{change:+.0%}" if abs(change) > 0.005 else "0%"


def _stretches(advice: Advice, found: Findings) -> Table:
    if len(advice.stretches) == 1:
        return Table("", [], [])
    numbers = time_columns({"Mean wait today": [it.figures["mean_wait_s"] for it in found.today.results]})
    for row in advice.rows:
        if row.sharing == "routed" or row.resizable == "half":
            numbers[row.name.capitalize()] = list(map(_percent, row.jct_changes))
    days = {"From": [it.first_day for it in advice.stretches], "To": [it.last_day for it in advice.stretches]}
    return table_of("The change in each stretch", days, numbers)


def _largest_jobs(site: SiteWorkload) -> Table:
    jobs = heapq.nlargest(_LARGEST_JOBS, (job for job in site.history if not site.whole_gpu_reason(job)), gpu_seconds)
    text = {"Job": [job.id for job in jobs], "Name": [job.name or job.workload for job in jobs]}
    numbers = {
        "GPU-hours": [f"{gpu_seconds(job) / 3600:,.1f}" for job in jobs],
        "Peak memory, GiB": [f"{job.memory_mib / 1024:.1f}" if job.memory_mib else "" for job in jobs],
        "Average use": ["" if job.mean_use is None else f"{job.mean_use:.0%}" for job in jobs],
        "Peak use": [f"{job.utilisation:.0%}" if job.utilisation else "" for job in jobs],
    }
    return table_of("The largest jobs that could use a slice", text, numbers)


def comparison_report(
    title: str,
    results: Mapping[str, Sequence[Result]],
    jct_by_load: Curves,
    notes: Sequence[str],
    load_label: str = _RELATIVE_LOAD,
) -> ReportContent:
    """`results` has every policy's result for each trace, or for each load."""
    jcts_s: defaultdict[str, list[float]] = defaultdict(list)
    plot_data: defaultdict[str, dict[str, PlotData]] = defaultdict(dict)
    rows = []
    for group, own in results.items():
        for it in own:
            jcts_s[it.policy].append(it.figures["mean_jct_s"])
            plot_data[group] |= {it.policy: it.plot_data} if it.plot_data else {}
            times = (f"{it.figures[name]:,.0f}" for name in ("jobs", "mean_jct_s", "p99_jct_s", "makespan_s"))
            rows.append([group if it is own[0] else "", it.policy, *times, f"{it.figures['restarts_per_job']:.2f}"])
    columns = ["", "Policy", "Jobs", "Mean JCT, s", "p99 JCT, s", "Makespan, s", "Restarts per job"]
    return ReportContent(
        title=title,
        headline=_ranking({policy: mean(own) for policy, own in jcts_s.items()}),
        lead=[f"{JCT_MEANING} All figures are simulated."],
        tables=[Table("Results", columns, rows, 2)],
        plot_data=plot_data,
        load_label=load_label,
        jct_by_load=jct_by_load,
        notes=notes,
    )


def _ranking(jct_s: Mapping[str, float]) -> str:
    best, *others = sorted(jct_s, key=jct_s.__getitem__)
    if not others:
        return f"{best} has a mean completion time of {duration(jct_s[best])}."
    lead = 1 - jct_s[best] / jct_s[others[0]]
    against = f"{lead:.0%} below" if lead >= 0.005 else "about the same as"
    return f"{best} has the lowest mean completion time, {duration(jct_s[best])}: {against} {others[0]}."
