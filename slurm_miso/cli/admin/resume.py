from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config


@click.command("resume")
@config_option
def command(config_path: Path) -> None:
    """Allow resizes and moves again after `slurm-miso pause`."""
    Operator(load_config(config_path)).set_paused(False)
    click.echo("Resumed.")
