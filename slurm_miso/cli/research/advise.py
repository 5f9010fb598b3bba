import os
import textwrap
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click
from click.core import ParameterSource

from slurm_miso.cli.options import GroupedCommand, Number, echo_json, json_option, option_group
from slurm_miso.cli.options.report_options import destination_from, echo_table, report_options
from slurm_miso.cli.options.simulation_options import FILE, progress_bar
from slurm_miso.cli.options.system_options import listed
from slurm_miso.cli.options.whole_site_options import node_size_from, node_size_options
from slurm_miso.errors import MisoError
from slurm_miso.model.watched import WatchedRun
from slurm_miso.model.words import counted
from slurm_miso.simulator.advice.search import Search
from slurm_miso.simulator.advice.site import Given, model_of, site_of
from slurm_miso.simulator.advice.stretches import Stretch, one_stretch, sample
from slurm_miso.simulator.advice.verdict import Advice, advise, describe_shares
from slurm_miso.simulator.advice.watched import add_watched
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.report.compose import CHANGE_MEANING, JCT_MEANING, advice_report, advice_table, advice_title
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.profiles import miso_curves, read_profiles
from slurm_miso.simulator.traces.records import History
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_WIDTH, _LOG_INTERVAL_S = 100, 10.0
_Result = TypeVar("_Result")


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
    click.option(
        "--gpus-per-node",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="The GPUs in each node.  [default: the most that were in use on one node, or 4]",
    ),
    *node_size_options,
    click.option("--gpu-model", help="The model of the GPUs.  [default: the history's most common, or A100-40GB]"),
    click.option("--partition", "partitions", multiple=True, help="Replay only the jobs of these partitions."),
    click.option(
        "--watched",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="SPOOL",
        help="Take each job's kind, peak memory and average use from the folder 'watched' of this spool, or a copy.",
    ),
)
@option_group(
    "The replay",
    click.option(
        "--jobs",
        "most_jobs",
        type=click.IntRange(1),
        default=1000,
        metavar="N",
        help="Use only a stretch of N consecutive jobs.  [default: 1000 with --busyness]",
    ),
    click.option(
        "--busyness",
        type=Number(0, 1),
        default=0.5,
        show_default=True,
        help="Which stretch to use, from 0 for the quietest to 1 for the busiest.",
    ),
    click.option("--replay", is_flag=True, help="Replay all of a long history, not five stretches. This is slow."),
    click.option("--static", is_flag=True, help="Also try static MIG layouts on dedicated GPUs."),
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
    gpus_per_node: int | None,
    gpu_model: str | None,
    partitions: tuple[str, ...],
    watched: Path | None,
    profiles: Path | None,
    restart_cost_s: float,
    most_jobs: int,
    busyness: float,
    replay: bool,
    static: bool,
    seed: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Estimate what a cluster would gain, from its job history.

    Replays HISTORY as today, with unchanged jobs under routing, with the best fixed split of the GPUs, and as one pool.

    \b
    To export HISTORY:
      SLURM_TIME_FORMAT=standard sacct --allusers --duplicates --parsable2 --starttime now-30days \\
        --format JobID,User,Submit,Start,End,ElapsedRaw,TimelimitRaw,State,Partition,NodeList,AllocTRES,TRESUsageInMax,AdminComment,JobName
    """  # noqa: E501
    destination, context = destination_from(options), click.get_current_context()
    given = Given(gpus, gpus_per_node, gpu_model, node_size_from(options), listed(partitions))
    recorded = _read(history, watched)
    curves = read_profiles(profiles, model_of(recorded, given)) if profiles else miso_curves()
    site = site_of(recorded, given, curves)
    del recorded  # the site has a copy of its jobs
    if any(context.get_parameter_source(it) != ParameterSource.DEFAULT for it in ("most_jobs", "busyness")):
        stretches = [one_stretch(site, most_jobs, busyness)]
    else:
        stretches = [Stretch(site.history)] if replay else sample(site)
    setup = Setup(site.model, site.gpus, curves, restart_cost_s=restart_cost_s, seed=seed)
    search = Search(site, setup, stretches, _track, destination.is_wanted)
    found = search.compare(with_static=static)
    advice = advise(site, stretches, found)
    if as_json:
        echo_json(advice)
    else:
        _echo(advice)
    if destination.is_wanted:
        destination.save(advice_report(search, found, advice))


def _read(path: Path, watched: Path | None) -> History:
    runs = _watched_runs(watched) if watched else None
    with progress_bar() as bar:
        bar.add_task("Reading the history", total=None)
        history = read_history(path)
    if runs:
        if not history.format.startswith("sacct"):
            raise MisoError(f"--watched needs an export from sacct, and {path} has the format {history.format}.")
        add_watched(history, runs)
    return history


def _watched_runs(path: Path) -> list[WatchedRun]:
    spool = path.absolute().parent if path.absolute().name == "watched" else path
    if not (spool / "watched").is_dir():
        raise MisoError(f"{path} has no folder 'watched'. Give the spool of a cluster that runs slurm-miso-watch.")
    store = WatchedRuns(Spool(spool))
    if not (store.may_read_all() or os.access(spool / "watched", os.R_OK | os.X_OK)):
        raise MisoError(f"only an operator may read {spool / 'watched'}. Run this as one, or on a copy of that folder.")
    if not (runs := store.read_all()):
        raise MisoError(f"{spool / 'watched'} has no record of a job yet.")
    return runs


def _echo(advice: Advice) -> None:
    for sentence in advice.findings:
        click.secho(textwrap.fill(sentence, _WIDTH, break_on_hyphens=False), bold=sentence == advice.findings[0])
    click.echo(f"\n{advice_title(advice)}")
    echo_table(advice_table("", [*advice.rows, *advice.other_assumptions]))
    click.echo(f"{JCT_MEANING}\n{CHANGE_MEANING}\n")
    for note in (describe_shares(advice), *advice.assumptions, *advice.notes, " ".join(advice.not_on_hardware)):
        click.echo(textwrap.fill(note, _WIDTH, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False))


def _track(results: Iterable[_Result], total: int, title: str) -> Iterator[_Result]:
    """A bar on a terminal. In a log, a line for each stage, and more while a stage is slow."""
    with progress_bar() as bar:
        if bar.disable:
            click.echo(f"{title}: {counted(total, 'run')}", err=True)
        said_s = time.monotonic()
        for done, result in enumerate(bar.track(results, total, description=title), 1):
            if bar.disable and time.monotonic() - said_s > _LOG_INTERVAL_S:
                click.echo(f"  {done} of {total} done", err=True)
                said_s = time.monotonic()
            yield result
