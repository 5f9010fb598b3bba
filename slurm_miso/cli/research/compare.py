from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import click
from rich.table import Table
from rich.text import Text

from slurm_miso.cli.options import GroupedCommand, echo_json, json_option
from slurm_miso.cli.options.report_options import destination_from, echo_uncut, report_options
from slurm_miso.cli.options.simulation_options import FILE, progress_bar, setup_options
from slurm_miso.cli.options.system_options import POLICY_HELP, Choices, choices_from, echo_notes, system_options
from slurm_miso.model.words import counted
from slurm_miso.simulator.cases import Case, Result, notes_of, run_case
from slurm_miso.simulator.comparison import on_all_cores
from slurm_miso.simulator.report.compose import comparison_report
from slurm_miso.simulator.workload import OTHER_LOADS, Workload, read_workload

_FIGURES = {
    "mean_jct_s": ("Mean JCT, s", ",.0f"),
    "p99_jct_s": ("p99 JCT, s", ",.0f"),
    "restarts_per_job": ("Restarts per job", ".2f"),
}


@click.command("compare", cls=GroupedCommand)
@click.argument("traces", nargs=-1, type=FILE)
@click.option("--trace", "more_traces", multiple=True, type=FILE, help="Another way to name one of TRACES.")
@click.option(
    "--policy",
    "--policies",
    "typed",
    multiple=True,
    default=["whole,static,miso,adaptive"],
    show_default=True,
    help=f"The policies, separated by commas: {POLICY_HELP}",
)
@setup_options
@system_options
@report_options
@json_option
def command(
    traces: tuple[Path, ...], more_traces: tuple[Path, ...], typed: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Replay TRACES under several policies, and show the results side by side."""
    if not traces and not more_traces:
        raise click.UsageError("Name at least one trace. `slurm-miso generate` makes one.")
    destination, chosen = destination_from(options), choices_from(typed, options)
    workloads = [read_workload(path) for path in dict.fromkeys((*more_traces, *traces))]
    if chosen.has_mig_policy:  # then every policy gets only the jobs that it can run
        workloads = [it.for_slices(chosen.setup.model) for it in workloads]
    results = _replayed(chosen, workloads, wants_plots=destination.is_wanted)
    notes = notes_of(workloads, (it for own in results for it in own))
    unique = len({it.path.name for it in workloads}) == len(workloads)
    named = {it.path.name if unique else str(it.path): own for it, own in zip(workloads, results, strict=True)}
    echo_notes(notes)
    if as_json:
        pairs = zip(workloads, results, strict=True)
        echo_json([{"trace": str(trace.path), "policy": it.policy, **it.figures} for trace, own in pairs for it in own])
    else:
        echo_uncut(_table(named))
    if destination.is_wanted:
        by_load = {1.0: results} | {it: _replayed(chosen, [w.faster(it) for w in workloads]) for it in OTHER_LOADS}
        curves = {
            str(policy): [(load, _means(own, "mean_jct_s")[number]) for load, own in by_load.items()]
            for number, policy in enumerate(chosen.policies)
        }
        title = f"Policies on {counted(chosen.setup.gpus, 'simulated GPU')}"
        destination.save(comparison_report(title, named, curves, notes))


def _replayed(chosen: Choices, workloads: Sequence[Workload], *, wants_plots: bool = False) -> list[list[Result]]:
    """For each workload, each policy's result."""
    cases = [
        Case(policy, workload, chosen.setup, chosen.settings, wants_plots=wants_plots)
        for workload in workloads
        for policy in chosen.policies
    ]
    with progress_bar() as bar:
        results = list(bar.track(on_all_cores(run_case, cases), len(cases)))
    return [results[first : first + len(chosen.policies)] for first in range(0, len(results), len(chosen.policies))]


def _means(results: Sequence[Sequence[Result]], figure: str) -> list[float]:
    return [mean(it.figures[figure] for it in own) for own in zip(*results, strict=True)]


def _table(results: Mapping[str, Sequence[Result]]) -> Table:
    table, each = Table("", box=None, pad_edge=False), list(results.values())
    for result in each[0]:
        table.add_column(result.policy, justify="right", no_wrap=True)
    for figure, (title, form) in _FIGURES.items():
        table.add_row(title, *(format(value, form) for value in _means(each, figure)), style="bold")
        if len(results) > 1:
            for name, own in results.items():
                table.add_row(Text(f"  {name}"), *(format(it.figures[figure], form) for it in own))
    return table
