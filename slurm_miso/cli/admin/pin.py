from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands


@click.command("pin")
@config_option
@click.argument("job")
def command(config_path: Path, job: str) -> None:
    """Keep JOB on its current slice.

    A waiting job keeps the first slice that it gets. `slurm-miso unpin` undoes this.
    """
    Operator(load_config(config_path)).hold(SlurmCommands().jobs(), job)
    click.echo(f"Job {job} is pinned. `slurm-miso unpin {job}` undoes this.")
