import os
from pathlib import Path

import click
from rich.console import Console

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.cli.status.history import as_table, forget, remembered
from slurm_miso.config import load_config
from slurm_miso.model.words import counted
from slurm_miso.spool.layout import Spool


@click.command("history")
@config_option
@json_option
@click.option("--forget", "names", multiple=True, metavar="ID|NAME", help="Forget the entry with this id or name.")
@click.option("--forget-all", is_flag=True, help="Forget all your entries.")
def command(config_path: Path, as_json: bool, names: tuple[str, ...], forget_all: bool) -> None:
    """List or forget what is remembered about your jobs.

    slurm-miso remembers each job's speed and memory use, so that a similar job starts at the right size.
    """
    spool = Spool(Path(load_config(config_path).spool))
    if names or forget_all:
        count = forget(spool, os.getuid(), None if forget_all else names)
        click.echo(f"Forgot {counted(count, 'kind')} of job.", err=as_json)
    entries = remembered(spool, os.getuid())
    if as_json:
        echo_json(entries)
    elif not (names or forget_all):
        console = Console() if Console().is_terminal else Console(width=200)
        console.print(as_table(entries) if entries else "Nothing is remembered of your jobs.")
