import sys
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.cli.site_options import explain_permission_errors, listed_gpus, node_option
from slurm_miso.config import load_config
from slurm_miso.node.sync import sync_node
from slurm_miso.site.mig_mode import enable_mig


@click.group("node")
def command() -> None:
    """Enable MIG mode or synchronise slices on a compute node."""


@command.command()
@config_option
@node_option
@explain_permission_errors()
def sync(config_path: Path, node: str) -> None:
    """Publish this node's GPUs and slices, and remove slices whose jobs are gone."""
    config = load_config(config_path)
    listed_gpus(config, config_path, node)
    for gpu in sync_node(config, config_path, node).gpus:
        slices = ", ".join(f"{found.profile} at slot {found.start} ({found.state})" for found in gpu.slices)
        click.echo(f"{node} GPU {gpu.index}: {gpu.problem or gpu.fault or slices or 'no slices'}")
        for note in filter(None, (found.note for found in gpu.slices)):
            click.echo(f"  {note}")


@command.command("enable-mig")
@config_option
@node_option
@click.option(
    "--gpu", "gpus", type=int, multiple=True, help="The index of a GPU.  [default: all of this node's managed GPUs]"
)
@explain_permission_errors()
def enable(config_path: Path, node: str, gpus: tuple[int, ...]) -> None:
    """Turn MIG mode on for this node's managed GPUs.

    On an A100 or A30, this resets the GPU.
    """
    config = load_config(config_path)
    outcomes = enable_mig(config, node, listed_gpus(config, config_path, node, gpus))
    for outcome in outcomes:
        click.echo(f"{node}: {outcome.text}", err=not outcome.is_on)
    sync_node(config, config_path, node)
    sys.exit(0 if all(outcome.is_on for outcome in outcomes) else 1)
