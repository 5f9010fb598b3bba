from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from slurm_miso.cli.options import GroupedCommand, Number, echo_json, json_option, option_group
from slurm_miso.cli.options.report_options import FOLDER, destination_from, echo_table, report_options
from slurm_miso.cli.options.simulation_options import FILE, progress_bar, setup_options
from slurm_miso.cli.options.system_options import POLICY_HELP, choices_from, echo_notes, listed, system_options
from slurm_miso.model.words import counted
from slurm_miso.simulator.cases import Case, Result, notes_of
from slurm_miso.simulator.report.compose import comparison_report
from slurm_miso.simulator.report.content import Table
from slurm_miso.simulator.sweep import Point, Sweep, rows_of
from slurm_miso.simulator.traces.blox_stream import Stream
from slurm_miso.simulator.workload import Workload, miso_workload, read_workload

_BLOX_WINDOW = range(3000, 4001)


def _loads(ctx: click.Context, param: click.Parameter, typed: tuple[str, ...]) -> list[float]:
    return sorted({Number(1e-3, 1e6).convert(load, param, ctx) for load in listed(typed)})


@click.command("sweep", cls=GroupedCommand)
@click.option(
    "--policy",
    "--policies",
    "typed",
    multiple=True,
    required=True,
    help=f"The policies, separated by commas: {POLICY_HELP}",
)
@click.option(
    "--load",
    "--loads",
    "loads",
    multiple=True,
    required=True,
    callback=_loads,
    help="The loads in jobs per hour, such as 1,3,5.",
)
@option_group(
    "Where the jobs come from",
    click.option("--trace", type=FILE, help="A job trace. Its arrival times are scaled to give each load."),
    click.option(
        "--workload",
        "generator",
        type=click.Choice(["miso", "blox", "blox-small"]),
        help="Generate the jobs. Blox's generator cycles through the jobs of --trace, if that is given.  "
        "[default: miso for MIG policies, otherwise blox]",
    ),
    click.option(
        "--jobs",
        "count",
        type=click.IntRange(1, 10**6),
        metavar="N",
        help="Report results for the first N generated jobs.",
    ),
    click.option("--keep-durations", is_flag=True, help="Have Blox's generator keep the trace's durations."),
    click.option("--multi-gpu", is_flag=True, help="Have Blox's generator keep the trace's GPU counts, up to 16."),
)
@setup_options
@system_options
@click.option(
    "--out",
    type=FOLDER,
    required=True,
    help="The directory for the results. Runs whose results are already there are not repeated.",
)
@report_options
@json_option
def command(
    typed: tuple[str, ...],
    loads: list[float],
    trace: Path | None,
    generator: str | None,
    count: int | None,
    keep_durations: bool,
    multi_gpu: bool,
    out: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Simulate every policy at every load, on all CPU cores.

    After an interruption, the same command continues where it stopped.
    """
    destination, chosen = destination_from(options, out / "report.html"), choices_from(typed, options)
    if trace and generator == "miso":
        raise click.UsageError("--workload miso has its own jobs, and takes no --trace.")
    logged, setup, settings = read_workload(trace) if trace else None, chosen.setup, chosen.settings
    if not generator and not logged:
        generator = "miso" if chosen.has_mig_policy else "blox"
    if generator != "miso" and (generator or count):
        settings = replace(settings, tracked=settings.tracked or (range(count) if count else _BLOX_WINDOW))

    def at(load: float) -> Workload:
        if logged and not generator:
            workload = logged.at_rate(load)
        elif generator == "miso":
            workload = miso_workload(count or (settings.tracked or range(100)).stop, load, setup.seed)
        else:
            jobs = list(logged.records) if logged else []
            stream = Stream(load, setup.seed + 1, generator == "blox-small", jobs, keep_durations, multi_gpu)
            workload = Workload(Path("Blox's jobs"), stream)
        return workload.for_slices(setup.model, settings.tracked) if chosen.has_mig_policy else workload

    workloads = {load: at(load) for load in loads}
    cases = {Point(it, load): Case(it, workloads[load], setup, settings) for it in chosen.policies for load in loads}
    results = _run(cases, out)

    notes = notes_of(workloads.values(), results.values())
    curves = {str(it): [(n, results[Point(it, n)].figures["mean_jct_s"]) for n in loads] for it in chosen.policies}
    echo_notes(notes)
    if as_json:
        echo_json(rows_of(results))
    else:
        echo_table(_table_of(curves, loads))
    by_load = {f"{n:.12g} jobs an hour": [results[Point(it, n)] for it in chosen.policies] for n in loads}
    title = f"Policies at {counted(len(loads), 'load')} on {counted(setup.gpus, 'simulated GPU')}"
    destination.save(comparison_report(title, by_load, curves, notes, "Jobs an hour"))


def _run(cases: dict[Point, Case], out: Path) -> dict[Point, Result]:
    sweep = Sweep(out, cases)
    if sweep.resumed:
        click.echo(f"{sweep.resumed} of {len(cases)} runs are already in {out}.", err=True)
    with progress_bar() as bar:
        task = bar.add_task("runs", total=len(cases), completed=sweep.resumed)
        return sweep.run(lambda: bar.advance(task))


def _table_of(curves: dict[str, list[tuple[float, float]]], loads: list[float]) -> Table:
    rows = [[policy, *(f"{jct_s:,.0f}" for _, jct_s in points)] for policy, points in curves.items()]
    return Table("", ["Mean JCT, s, at jobs an hour:", *(f"{load:g}" for load in loads)], rows)
