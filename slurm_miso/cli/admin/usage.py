from datetime import datetime, timedelta
from pathlib import Path

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.model.words import counted
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.lease_usage import LeaseUsage, read_lease_usage
from slurm_miso.slurm.leases import lease_user
from slurm_miso.slurm.usage import Usage, read_usage
from slurm_miso.spool.layout import Spool

_HOLDERS = ("user", "account")


@click.command("usage")
@click.option("--since", type=click.DateTime(), help="The start of the period.  [default: 30 days before --until]")
@click.option("--until", type=click.DateTime(), help="The end of the period.  [default: now]")
@click.option("--by", type=click.Choice(_HOLDERS), help="Sum by user only or by account only, instead of by both.")
@click.option(
    "--leases", is_flag=True, help="Report only the time for which GPUs were borrowed, and how much was unused."
)
@config_option
@json_option
def command(
    since: datetime | None, until: datetime | None, by: str | None, leases: bool, config_path: Path, as_json: bool
) -> None:
    """Report slice-hours by user and account, from slurmdbd.

    One hour on a 3g slice counts as three slice-hours. With a pool, the last line gives the leased time that no slice
    used.
    """
    until = until or datetime.now()
    if until.year <= 1970 or (since and since.year <= 1970):
        raise MisoError("Slurm keeps no records of 1970 or earlier. Give a later date.")
    since = since or until - timedelta(days=30)
    if since >= until:
        raise MisoError(f"--since must be before {until:%Y-%m-%d %H:%M:%S}.")
    holders = [by] if by else list(_HOLDERS)
    slurm = SlurmCommands()
    rows = read_usage(slurm, since, until, set(holders))
    config = load_config(config_path) if leases or (config_path.exists() and not as_json) else None
    leased = None
    if config and (leases or config.pool):
        models = Spool(Path(config.spool)).read_models(config.pooled)
        per_gpu = {node: model.whole.compute for (node, _), model in models.items()}
        leased = read_lease_usage(slurm.shell, lease_user(config).pw_name, per_gpu, since, until)
    if as_json:
        echo_json(leased if leases else rows)
        return
    click.echo(f"From {since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}")
    if not leases:
        Console().print(_table(rows, holders) if rows else "No job had a slice.")
    if leased:
        click.echo(_sentence(leased))


def _sentence(used: LeaseUsage) -> str:
    borrowed = f"{counted(used.leases, 'lease')} borrowed {used.gpu_hours:,.2f} GPU-hours"
    return f"{borrowed}, of which no slice used {used.unused_gpu_hours:,.2f}."


def _table(rows: list[Usage], holders: list[str]) -> Table:
    numbers = (Column(name, justify="right") for name in ("JOBS", "SLICE-HOURS"))
    table = Table(*map(str.upper, holders), *numbers, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(getattr(row, holder)) for holder in holders), str(row.jobs), f"{row.slice_hours:,.2f}")
    return table
