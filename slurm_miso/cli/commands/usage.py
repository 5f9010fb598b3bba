from datetime import datetime, timedelta

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_miso.cli.options import echo_json, json_option
from slurm_miso.errors import MisoError
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.usage import read_usage

_HOLDERS = ("user", "account")


@click.command("usage")
@click.option("--since", type=click.DateTime(), help="The start of the period.  [default: 30 days before --until]")
@click.option("--until", type=click.DateTime(), help="The end of the period.  [default: now]")
@click.option("--by", type=click.Choice(_HOLDERS), help="Sum by user only or by account only, instead of by both.")
@json_option
def command(since: datetime | None, until: datetime | None, by: str | None, as_json: bool) -> None:
    """Report slice-hours by user and account, from slurmdbd.

    One hour on a 3g slice counts as three slice-hours.
    """
    until = until or datetime.now()
    if until.year <= 1970 or (since and since.year <= 1970):
        raise MisoError("Slurm keeps no records of 1970 or earlier. Give a later date.")
    since = since or until - timedelta(days=30)
    if since >= until:
        raise MisoError(f"--since must be before {until:%Y-%m-%d %H:%M:%S}.")
    holders = [by] if by else list(_HOLDERS)
    rows = read_usage(SlurmCommands(), since, until, set(holders))
    if as_json:
        echo_json(rows)
        return
    numbers = (Column(name, justify="right") for name in ("JOBS", "SLICE-HOURS"))
    table = Table(*map(str.upper, holders), *numbers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(getattr(row, holder)) for holder in holders), str(row.jobs), f"{row.slice_hours:,.2f}")
    click.echo(f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}")
    Console().print(table if rows else "No job had a slice.")
