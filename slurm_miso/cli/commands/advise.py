import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from slurm_miso.cli.options import GroupedCommand, Number, echo_json, json_option, option_group
from slurm_miso.cli.report_options import destination_from, echo_table, report_options
from slurm_miso.cli.simulation_options import FILE, progress_bar
from slurm_miso.cli.system_options import listed
from slurm_miso.simulator.advice.search import at_other_loads, search
from slurm_miso.simulator.advice.site import ReplayWindow, site_of
from slurm_miso.simulator.advice.trials import ReplayResult
from slurm_miso.simulator.advice.verdict import advise, describe_shares
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.report.compose import advice_report, advice_table, advice_title
from slurm_miso.traces.formats import read_history
from slurm_miso.traces.profiles import miso_curves, read_profiles

_WIDTH = 100


@click.command("advise", cls=GroupedCommand)
@click.argument("history", type=FILE)
@option_group(
    "The cluster",
    click.option(
        "--gpus",
        type=click.IntRange(1, 100_000),
        metavar="N",
        help="The number of GPUs.  [default: the most that were in use at once]",
    ),
    click.option("--gpu-model", help="The model of the GPUs.  [default: the history's most common, or A100-40GB]"),
    click.option("--partition", "partitions", multiple=True, help="Replay only the jobs of these partitions."),
)
@option_group(
    "The replay",
    click.option(
        "--jobs",
        "most_jobs",
        type=click.IntRange(1),
        default=1000,
        show_default=True,
        metavar="N",
        help="The number of consecutive jobs to replay.",
    ),
    click.option(
        "--busyness",
        type=Number(0, 1),
        default=0.5,
        show_default=True,
        help="Which period to replay, from 0 for the quietest to 1 for the busiest.",
    ),
    click.option(
        "--profiles",
        type=FILE,
        help="A CSV file of speed curves to assign to the jobs.  [default: MISO's measurements]",
    ),
    click.option(
        "--restart-cost",
        "restart_cost_s",
        type=Number(0, 1e9),
        default=30.0,
        show_default=True,
        metavar="S",
        help="The seconds that a job loses at each restart.",
    ),
    click.option(
        "--seed", type=click.IntRange(0), default=0, metavar="N", help="The random seed for assigning curves."
    ),
)
@report_options
@json_option
def command(
    history: Path,
    gpus: int | None,
    gpu_model: str | None,
    partitions: tuple[str, ...],
    profiles: Path | None,
    restart_cost_s: float,
    most_jobs: int,
    busyness: float,
    seed: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Estimate what a cluster would gain, from its job history.

    Replays HISTORY three ways: as the cluster runs today, on the best static MIG layout, and under slurm-miso.

    \b
    To export HISTORY:
      sacct --allusers --duplicates --parsable2 --starttime now-30days \\
        --format JobID,Submit,Start,End,ElapsedRaw,State,Partition,AllocTRES,TRESUsageInMax
    """
    destination = destination_from(options)
    site = site_of(read_history(history), gpus, gpu_model, listed(partitions), ReplayWindow(most_jobs, busyness))
    curves = read_profiles(profiles, site.model) if profiles else miso_curves()
    found = search(site, Setup(site.model, site.gpus, curves, restart_cost_s=restart_cost_s, seed=seed), _watch)
    advice = advise(site, found)
    if as_json:
        echo_json(advice)
    else:
        click.secho(textwrap.fill(advice.headline, _WIDTH), bold=True)
        click.echo(f"{textwrap.fill(describe_shares(advice), _WIDTH)}\n\nReplayed: {advice_title(advice)}")
        echo_table(advice_table("", advice.rows))
        click.echo()
        for note in (*advice.assumptions, *advice.notes):
            click.echo(textwrap.fill(note, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))
    if destination.is_wanted:
        by_load = at_other_loads([it for it in (found.today, found.static, found.middle) if it], _watch)
        destination.save(advice_report(history.name, site, advice, by_load))


def _watch(findings: Iterable[ReplayResult | None], total: int, title: str) -> list[ReplayResult | None]:
    with progress_bar() as bar:
        if bar.disable:
            click.echo(f"Replaying: {title}", err=True)
        return list(bar.track(findings, total, description=title))
