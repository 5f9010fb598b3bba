from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config


@click.command("pause")
@config_option
def command(config_path: Path) -> None:
    """Stop resizing and moving running jobs.

    Waiting jobs still start on free slices. `slurm-miso resume` ends the pause.
    """
    Operator(load_config(config_path)).set_paused(True)
    click.echo("Paused. Moves that are under way will finish. `slurm-miso resume` undoes this.")
