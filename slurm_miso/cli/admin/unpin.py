from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands


@click.command("unpin")
@config_option
@click.argument("job")
def command(config_path: Path, job: str) -> None:
    """Let the planner choose JOB's size again, after `slurm-miso pin` or `slurm-miso resize`."""
    Operator(load_config(config_path)).release(SlurmCommands().jobs(), job)
    click.echo(f"Job {job} is no longer pinned or held to a size by an operator.")
