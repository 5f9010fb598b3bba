from dataclasses import asdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from slurm_miso.cli.options import echo_json, json_option
from slurm_miso.cli.simulation_options import FILE, progress_bar, setup_from, setup_options
from slurm_miso.policies import require_known
from slurm_miso.simulator.comparison import summaries
from slurm_miso.simulator.experiment import Summary
from slurm_miso.traces.jobs import read_trace

_FIGURES = {
    "mean_jct_s": ("Mean JCT, s", ",.0f"),
    "p99_jct_s": ("p99 JCT, s", ",.0f"),
    "restarts_per_job": ("Restarts a job", ".2f"),
}


@click.command("compare")
@click.argument("traces", nargs=-1, type=FILE)
@click.option("--trace", "more_traces", multiple=True, type=FILE, help="The same as one of TRACES.")
@click.option(
    "--policy",
    "--policies",
    "typed",
    multiple=True,
    default=["whole,static,miso,adaptive"],
    show_default=True,
    help="Repeat it, or put commas between.",
)
@setup_options
@json_option
def command(
    traces: tuple[Path, ...], more_traces: tuple[Path, ...], typed: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Replay TRACES under several policies, and show the results side by side."""
    if not traces and not more_traces:
        raise click.UsageError("Name at least one trace. `slurm-miso generate` makes one.")
    policies = list(dict.fromkeys(require_known(name.strip()) for names in typed for name in names.split(",")))
    setup = setup_from(**options)
    jobs = {path: read_trace(path, setup.curves, setup.model) for path in (*more_traces, *traces)}
    pairs = list(product(jobs, policies))
    with progress_bar() as bar:
        done = bar.track(summaries([(setup, policy, jobs[path]) for path, policy in pairs]), len(pairs))
        results = dict(zip(pairs, done, strict=True))
    if as_json:
        echo_json([{"trace": str(path), "policy": policy, **asdict(it)} for (path, policy), it in results.items()])
    else:
        Console().print(_table(results, list(jobs), policies))


def _table(results: dict[tuple[Path, str], Summary], paths: list[Path], policies: list[str]) -> Table:
    table = Table("", box=None, pad_edge=False)
    for policy in policies:
        table.add_column(policy, justify="right", no_wrap=True)
    unique = len({path.name for path in paths}) == len(paths)
    for figure, (title, form) in _FIGURES.items():
        values = {pair: getattr(summary, figure) for pair, summary in results.items()}
        means = [mean(values[path, policy] for path in paths) for policy in policies]
        table.add_row(title, *(format(value, form) for value in means), style="bold")
        for path in paths if len(paths) > 1 else ():
            cells = (format(values[path, policy], form) for policy in policies)
            table.add_row(Text(f"  {path.name if unique else path}"), *cells)
    return table
