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
from slurm_miso.policies.routing.hindsight import outcomes
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.speed.profiles import miso_curves
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_DEFAULT_PERIOD_S = 30 * 86400
_REASONS_SHOWN = 20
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
    """Report what routing would free, what owners could free, and the GPUs that jobs hold idle.

    An operator sees everyone's jobs. Other users see their own, once they have ended.
    """
    config = load_config(config_path)
    store, uid = WatchedRuns(Spool(Path(config.spool))), _uid_of(user) if user else None
    since_s = min(max(since, _FIRST_DAY), _LAST_DAY).timestamp() if since else time.time() - _DEFAULT_PERIOD_S
    if store.may_read_all():
        known = store.read_all(since_s)
    elif uid in (None, os.getuid()):
        known = store.read_own(os.getuid(), since_s)
    else:
        raise MisoError(f"only an operator may see the jobs of {user}. Leave out --user to see your own.")
    slowdown = max_slowdown or config.max_slowdown
    found = outcomes(known, slowdown, Prior(miso_curves().values()))
    runs = [run for run in known if uid in (None, run.uid)]
    rows, total = grouped(runs, found, by, slowdown), summed(runs, found, slowdown)
    if as_json:
        echo_json({"rows": rows, "total": total, "max_slowdown": slowdown})
    elif not runs and not store.may_read_all():
        click.echo("None of your jobs was watched in this period. A job is listed once it has ended.")
    elif not runs:
        click.echo("No job has been watched in this period. The service slurm-miso-watch must run on the GPU nodes.")
    else:
        (Console() if Console().is_terminal else Console(width=200)).print(_table(rows, by))
        click.echo("\n" + "\n".join(_conclusions(runs, total, slowdown)))
        if reasons := list(_reasons(rows)):
            click.echo("\nWhy routing leaves jobs on whole GPUs:\n" + "\n".join(reasons))


def _conclusions(runs: Sequence[WatchedRun], total: WatchedGroup, slowdown: float) -> Iterator[str]:
    judged = len({(run.uid, run.job_id) for run in runs if not run.profile})
    routed = len({(run.uid, run.job_id) for run in runs if run.routed_kind})
    if routed:
        yield f"Routing gave a slice to {counted(routed, 'job')}. What that freed is not counted here."
    if judged:
        yield (
            f"Routing would have given a slice to {total.routed_jobs - routed:,} of {counted(judged, 'job')}, "
            f"and freed {total.freed_gpu_hours:,.1f} of {total.gpu_hours:,.1f} GPU-hours. "
            "It needs Slurm 23.02 or later."
        )
        yield (
            f"Owners could free {total.by_asking_gpu_hours:,.1f} more by asking for the slice under ON, with "
            f"--gres=mig:SLICE, for the jobs that would fit. Those would take at most {slowdown:g} times as long."
        )
    if any(run.idle_s is not None for run in runs):
        yield (
            f"Jobs held {total.idle_gpu_hours:,.1f} GPU-hours idle, of which notebooks and other interactive jobs "
            f"held {total.interactive_idle_gpu_hours:,.1f}."
        )
    if total.jobs > judged:
        yield f"{counted(total.jobs - judged, 'job')} already ran in MIG mode, where the driver reports no use."


def _reasons(rows: Sequence[WatchedGroup]) -> Iterator[str]:
    held = sorted((row for row in rows if row.held_back), key=lambda row: -row.held_back[0].gpu_hours)
    for row in held[:_REASONS_SHOWN]:
        first, name = row.held_back[0], " ".join(filter(None, (row.user, row.kind)))
        yield _printable(f"  {name}, {counted(first.jobs, 'job')} ({first.rule}): {first.why}. {first.remedy}".rstrip())
    if len(held) > _REASONS_SHOWN:
        yield f"  For the other {counted(len(held) - _REASONS_SHOWN, 'row')}, use --user or --json."


def _uid_of(user: str) -> int:
    try:
        return int(user) if user.isdecimal() else pwd.getpwnam(user).pw_uid
    except KeyError as error:
        raise MisoError(f"there is no user {user!r}.") from error


def _table(rows: Sequence[WatchedGroup], by: str) -> Table:
    names = ["USER"] if by == "user" else ["USER", by.upper()]
    figures = "JOBS", "GPU-HOURS", "PEAK MIB", "USE", "WOULD FIT", "ON", "ROUTED", "FREED", "BY ASKING", "IDLE"
    columns = [*map(Column, names), *(Column(name, justify="right") for name in figures), Column("HELD BACK BY")]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        cells = (
            *[row.user or "", _printable(row.kind or "")][: len(names)],
            *(f"{row.jobs:,}", f"{row.gpu_hours:,.2f}", f"{row.peak_mib:,}"),
            "-" if row.use is None else f"{row.use:.0%}",
            *(f"{row.fitting_jobs:,}", row.fits or "-", f"{row.routed_jobs:,}"),
            *(f"{hours:,.2f}" for hours in (row.freed_gpu_hours, row.by_asking_gpu_hours, row.idle_gpu_hours)),
            row.held_back[0].rule if row.held_back else "-",
        )
        table.add_row(*map(Text, cells))
    return table


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text)
