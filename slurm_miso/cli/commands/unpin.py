from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.daemon.operator import Operator
from slurm_miso.slurm.commands import SlurmCommands


@click.command("unpin")
@config_option
@click.argument("job")
def command(config_path: Path, job: str) -> None:
    """Hand JOB back to the planner, after `pin` or `resize`."""
    Operator(load_config(config_path)).release(SlurmCommands().jobs(), job)
    click.echo(f"No operator's hold is left on job {job}.")
