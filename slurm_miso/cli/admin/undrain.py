from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config


@click.command("undrain")
@config_option
@click.argument("targets", metavar="NODE[:GPU]...", nargs=-1, required=True)
def command(config_path: Path, targets: tuple[str, ...]) -> None:
    """Put drained nodes or GPUs back in service."""
    for node, gpu in Operator(load_config(config_path)).set_drained(targets, None):
        click.echo(f"{node}:{gpu} is in service.")
