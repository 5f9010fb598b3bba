import socket
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.node import hooks
from slurm_miso.slurm.commands import SlurmCommands


@click.group("node")
def command() -> None:
    """Commands for a compute node."""


@command.command()
@config_option
@click.option("--node", envvar="SLURMD_NODENAME", help="This node's name in Slurm.  [default: the short host name]")
def sync(config_path: Path, node: str | None) -> None:
    """Publish this node's GPUs and slices, and remove slices whose jobs are gone."""
    config, name = load_config(config_path), node or socket.gethostname().partition(".")[0]
    if name not in {listed for listed, _ in config.managed_gpus()}:
        raise MisoError(f"{config_path} lists no GPU of {name}. If Slurm has another name for this node, give --node.")
    for gpu in hooks.sync(config, name, lambda: SlurmCommands().runs_on(name)).gpus:
        slices = ", ".join(f"{found.profile} at slot {found.start} ({found.state})" for found in gpu.slices)
        click.echo(f"{name} GPU {gpu.index}: {gpu.problem or slices or 'no slices'}")
        for note in filter(None, (found.note for found in gpu.slices)):
            click.echo(f"  {note}")
