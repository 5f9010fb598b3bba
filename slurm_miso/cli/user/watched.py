import os
import pwd
import time
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_miso.cli.options import Number, config_option, echo_json, json_option
from slurm_miso.cli.status.watched import WatchedGroup, grouped, summed
from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.model.watched import WatchedRun
from slurm_miso.model.words import counted
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_DEFAULT_PERIOD_S = 30 * 86400
_FIRST_DAY, _LAST_DAY = datetime(1970, 1, 2), datetime(9999, 1, 1)  # `timestamp` fails near the ends of its range


@click.command("watched")
@config_option
@click.option("--since", type=click.DateTime(), help="Leave out jobs that ended earlier.  [default: 30 days ago]")
@click.option("--user", help="Show only this user's jobs. Only an operator may name another user.")
@click.option(
    "--by",
    type=click.Choice(["kind", "user", "job"]),
    default="kind",
    show_default=True,
    help="One row for each. A user's jobs are of one kind if their names differ only in their numbers.",
)
@click.option(
    "--max-slowdown",
    type=Number(1, 100),
    help="A slice fits if it makes the job at most this many times as long.  [default: the site's max_slowdown]",
)
@json_option
def command(
    config_path: Path, since: datetime | None, user: str | None, by: str, max_slowdown: float | None, as_json: bool
) -> None:
    """Report the memory and use of one-GPU jobs, and which would have fitted a slice.

    An operator sees everyone's jobs. Other users see their own, once they have ended.
    """
    config = load_config(config_path)
    store, uid = WatchedRuns(Spool(Path(config.spool))), _uid_of(user) if user else None
    since_s = min(max(since, _FIRST_DAY), _LAST_DAY).timestamp() if since else time.time() - _DEFAULT_PERIOD_S
    if store.may_read_all():
        runs = [run for run in store.read_all(since_s) if uid in (None, run.uid)]
    elif uid in (None, os.getuid()):
        runs = store.read_own(os.getuid(), since_s)
    else:
        raise MisoError(f"only an operator may see the jobs of {user}. Leave out --user to see your own.")
    slowdown = max_slowdown or config.max_slowdown
    rows, total = grouped(runs, by, slowdown), summed(runs, slowdown)
    if as_json:
        echo_json({"rows": rows, "total": total, "max_slowdown": slowdown})
    elif not runs:
        click.echo("No job has been watched in this period. The service slurm-miso-watch must run on the GPU nodes.")
    else:
        (Console() if Console().is_terminal else Console(width=200)).print(_table(rows, by))
        click.echo("\n" + " ".join(_conclusions(runs, total, slowdown)))


def _conclusions(runs: Sequence[WatchedRun], total: WatchedGroup, slowdown: float) -> Iterator[str]:
    judged = len({(run.uid, run.job_id) for run in runs if run.use is not None})
    if judged:
        yield (
            f"{total.fitting_jobs:,} of {counted(judged, 'job')} would have fitted a slice, taking at most "
            f"{slowdown:g} times as long. That frees {total.freed_gpu_hours:,.1f} of {total.gpu_hours:,.1f} GPU-hours."
        )
    if total.jobs > judged:
        yield f"{counted(total.jobs - judged, 'job')} already ran in MIG mode, where the driver reports no use."


def _uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError as error:
        raise MisoError(f"there is no user {user!r}.") from error


def _table(rows: Sequence[WatchedGroup], by: str) -> Table:
    names = ["USER", *[by.upper()] * (by != "user")]
    figures = "JOBS", "GPU-HOURS", "PEAK MIB", "USE", "WOULD FIT", "ON", "FREED GPU-HOURS"
    table = Table(*names, *(Column(name, justify="right") for name in figures), box=None, pad_edge=False)
    for row in rows:
        kind = "".join(letter if letter.isprintable() else "?" for letter in row.kind or "")
        cells = (
            *[row.user or "", kind][: len(names)],
            *(f"{row.jobs:,}", f"{row.gpu_hours:,.2f}", f"{row.peak_mib:,}"),
            "-" if row.use is None else f"{row.use:.0%}",
            *(f"{row.fitting_jobs:,}", row.fits or "-", f"{row.freed_gpu_hours:,.2f}"),
        )
        table.add_row(*map(Text, cells))
    return table
