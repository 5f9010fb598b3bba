"""The reports of `advise`, `compare` and `sweep`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.search import Evaluated
from slurm_miso.simulator.advice.site import SiteWorkload, gpu_seconds
from slurm_miso.simulator.advice.verdict import Advice, AdviceRow, describe_shares, name_of
from slurm_miso.simulator.cases import Result
from slurm_miso.simulator.report.content import ReportContent, Table, duration
from slurm_miso.simulator.schedule import PlotData

_LARGEST_JOBS = 10
_RELATIVE_LOAD = "Arrival rate, relative to the trace"
Curves = Mapping[str, Sequence[tuple[float, float]]]


def advice_table(title: str, rows: Sequence[AdviceRow]) -> Table:
    return Table(
        title,
        ["", "GPUs handed over", "Mean wait", "Mean JCT", "Change", "p99 JCT", "GPU-hours freed"],
        [
            [
                it.name,
                f"{it.gpus_handed_over:,}",
                duration(it.mean_wait_s),
                duration(it.mean_jct_s),
                f"{it.jct_change:+z.0%}",
                duration(it.p99_jct_s),
                f"{it.gpu_hours_freed:z,.1f}",
            ]
            for it in rows
        ],
    )


def advice_title(advice: Advice) -> str:
    hours = advice.rows[0].gpu_hours
    return f"{counted(advice.replayed_jobs, 'job')} ({hours:,.1f} GPU-hours) on {advice.gpus:,} {advice.gpu_model}"


def advice_report(
    source: str, site: SiteWorkload, advice: Advice, by_load: Sequence[Sequence[Evaluated]]
) -> ReportContent:
    small = sorted((job for job in site.history if not site.whole_gpu_reason(job)), key=gpu_seconds, reverse=True)
    largest = [
        [
            job.id,
            job.name or job.workload,
            f"{gpu_seconds(job) / 3600:,.1f}",
            f"{job.memory_mib / 1024:.1f} GiB" if job.memory_mib else "not recorded",
            f"{job.utilisation:.0%}" if job.utilisation else "not recorded",
        ]
        for job in small[:_LARGEST_JOBS]
    ]
    appendix = (
        advice_table("Results for each number of GPUs handed over", advice.sizes_tried),
        Table(
            "The largest jobs that could use a slice", ["Job", "Name", "GPU-hours", "Memory", "Utilisation"], largest, 2
        ),
    )
    return ReportContent(
        title=f"What {source} would gain from MIG slices",
        headline=advice.headline,
        lead=describe_shares(advice),
        tables=[advice_table(advice_title(advice), advice.rows)],
        plot_data={source: {name_of(it): it[1].plot_data for own in by_load for it in own if it[0].load == 1}},
        load_label=_RELATIVE_LOAD,
        jct_by_load={name_of(own[0]): [(case.load, it.mean_jct_s) for case, it in own] for own in by_load},
        notes=[*advice.assumptions, *advice.notes],
        appendix=[table for table in appendix if table.rows],
    )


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
        lead="A job's completion time (JCT) is the time from its submission to its end. All figures are simulated.",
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
