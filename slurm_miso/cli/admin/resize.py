from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands


@click.command("resize")
@config_option
@click.argument("job")
@click.argument("size")
def command(config_path: Path, job: str, size: str) -> None:
    """Fix the size of JOB at SIZE, such as 3g.

    The job gets more if it must have more memory. One that named no size keeps the site's default_memory, unless less
    is known to be safe.
    """
    operator = Operator(load_config(config_path))
    held = operator.hold(SlurmCommands().cluster().jobs, job, size)
    click.echo(f"Job {job} is fixed at {size} until `slurm-miso unpin {job}`. It waits if there is no room for that.")
    if held.ticket.request == "any":
        click.echo("It named no size, so it keeps the site's default_memory unless less is known to be safe.")
    click.echo("A running job moves only once its program has declared a way to save.")
    if operator.is_paused():
        click.echo("Moves are paused, so a running job keeps its slice until `slurm-miso resume`.")
