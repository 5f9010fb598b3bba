"""The reports of `advise`, `compare` and `sweep`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean

from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.pool_search import Compared
from slurm_miso.simulator.advice.pool_verdict import label_of
from slurm_miso.simulator.advice.search import Evaluated
from slurm_miso.simulator.advice.site import SiteWorkload, gpu_seconds
from slurm_miso.simulator.advice.verdict import Advice, AdviceRow, describe_shares, name_of
from slurm_miso.simulator.cases import Result
from slurm_miso.simulator.report.content import ReportContent, Table, duration
from slurm_miso.simulator.schedule import PlotData

JCT_MEANING = "A job's completion time (JCT) is the time from its submission to its end."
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


def pool_table(title: str, rows: Sequence[AdviceRow]) -> Table:
    def cells(it: AdviceRow) -> dict[str, str]:
        return {
            "": it.name.removesuffix(f", {it.resizable} resizable"),
            "Resizable": it.resizable or "",
            "Method": it.method or "",
            "Dedicated": f"{it.gpus_handed_over:,}" if it.gpus_handed_over else "",
            "Mean JCT": duration(it.mean_jct_s),
            "Change": f"{it.jct_change:+z.0%}" if it.resizable else "",
            "p99 JCT": duration(it.p99_jct_s),
            "Mean wait": duration(it.mean_wait_s),
            "Multi-GPU wait": "" if it.multi_gpu_wait_s is None else duration(it.multi_gpu_wait_s),
        }

    table = [cells(it) for it in rows]
    columns = [name for name in (table[0] if table else ()) if any(row[name] for row in table)]
    text_columns = sum(name in columns for name in ("", "Resizable", "Method"))
    return Table(title, columns, [[row[name] for name in columns] for row in table], text_columns)


def pool_report(
    site: SiteWorkload, advice: Advice, by_load: Sequence[Sequence[Compared]], plotted: Sequence[Compared]
) -> ReportContent:
    def name(run: Compared) -> str:
        return label_of(run) + ", half resizable" * (run.case.sharing != "today")

    count = plotted[0].figures.jobs
    stretch = "a replay" if count == advice.replayed_jobs else f"a replay of {count:,} jobs of a busy period"
    appendix = pool_table("Each fixed split that was tried", advice.sizes_tried), _largest_jobs(site)
    return ReportContent(
        title=f"What {site.path.name} would gain from MIG slices",
        headline=advice.headline,
        lead=f"{describe_shares(advice)} {JCT_MEANING}",
        tables=[pool_table(advice_title(advice), [*advice.rows, *advice.other_assumptions])],
        plot_data={stretch: {name(it): it.result.plot_data for it in plotted if it.result.plot_data}},
        load_label=_RELATIVE_LOAD,
        jct_by_load={
            name(own[0]) + " (estimate)" * (not own[0].case.is_exact): [
                (it.case.load, it.figures.mean_jct_s) for it in own
            ]
            for own in by_load
        },
        notes=[*advice.assumptions, *advice.notes],
        appendix=[table for table in appendix if table.rows],
    )


def _largest_jobs(site: SiteWorkload) -> Table:
    small = sorted((job for job in site.history if not site.whole_gpu_reason(job)), key=gpu_seconds, reverse=True)
    largest = [
        [
            job.id,
            job.name or job.workload,
            f"{gpu_seconds(job) / 3600:,.1f}",
            f"{job.memory_mib / 1024:.1f} GiB" if job.memory_mib else "not recorded",
            "not recorded" if job.mean_use is None else f"{job.mean_use:.0%}",
            f"{job.utilisation:.0%}" if job.utilisation else "not recorded",
        ]
        for job in small[:_LARGEST_JOBS]
    ]
    columns = "Job", "Name", "GPU-hours", "Peak memory", "Average use", "Peak use"
    return Table("The largest jobs that could use a slice", columns, largest, 2)


def advice_report(
    source: str, site: SiteWorkload, advice: Advice, by_load: Sequence[Sequence[Evaluated]]
) -> ReportContent:
    appendix = advice_table("Results for each number of GPUs handed over", advice.sizes_tried), _largest_jobs(site)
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
        lead=f"{JCT_MEANING} All figures are simulated.",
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
