from pathlib import Path

import click

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.status.explain import as_lines, explain


@click.command("explain")
@config_option
@json_option
@click.argument("job")
def command(config_path: Path, as_json: bool, job: str) -> None:
    """Show why JOB is waiting or why it has its size, and list its moves so far."""
    found = explain(load_config(config_path), SlurmCommands().jobs(), job.strip())
    if as_json:
        echo_json(found)
    else:
        click.echo("\n".join(as_lines(found)))
