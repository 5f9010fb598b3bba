import logging
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.cli.options.installation_options import explain_permission_errors, listed_gpus, node_option
from slurm_miso.config import load_config
from slurm_miso.install.gpus.mig_mode import MigModes, Outcome
from slurm_miso.install.manifest import Manifest, read_manifest
from slurm_miso.node.sync import sync_node
from slurm_miso.node.watch.watcher import Watcher


@click.group("node")
def command() -> None:
    """Watch jobs, switch MIG mode or synchronise slices on a compute node."""


@command.command()
@config_option
@node_option
@explain_permission_errors()
def sync(config_path: Path, node: str) -> None:
    """Publish this node's GPUs and slices, and clean up after jobs and leases that are gone."""
    config = load_config(config_path)
    listed_gpus(config, config_path, node)
    manifest = read_manifest(config_path) or Manifest()
    for gpu in sync_node(config, config_path, node, slurm_conf=manifest.slurm_conf).gpus:
        slices = ", ".join(f"{found.profile} at slot {found.start} ({found.state})" for found in gpu.slices)
        lease = f" (lease {gpu.lease.job_id}, {gpu.lease.state})" if gpu.lease else ""
        click.echo(f"{node} GPU {gpu.index}: {gpu.problem or gpu.fault or slices or 'no slices'}{lease}")
        for note in filter(None, [*(found.note for found in gpu.slices), gpu.lease and gpu.lease.note]):
            click.echo(f"  {note}")


@command.command()
@config_option
@node_option
@explain_permission_errors()
def watch(config_path: Path, node: str) -> None:
    """Measure the GPU memory and use of this node's one-GPU jobs, until stopped.

    It changes nothing, and needs neither MIG mode nor the daemon. The unit slurm-miso-watch runs it, and
    `slurm-miso watched` shows the results.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stopping.set())
    Watcher(load_config(config_path), node).run(stopping)


_gpu_option = click.option(
    "--gpu", "gpus", type=int, multiple=True, help="The index of a GPU.  [default: all of this node's dedicated GPUs]"
)


@command.command("enable-mig")
@config_option
@node_option
@_gpu_option
@explain_permission_errors()
def enable(config_path: Path, node: str, gpus: tuple[int, ...]) -> None:
    """Turn MIG mode on for this node's dedicated GPUs.

    It refuses a GPU that Slurm may still give to whole-GPU jobs. On an A100 or A30, this resets the GPU.
    """
    _switch(MigModes.enable, config_path, node, gpus)


@command.command("disable-mig")
@config_option
@node_option
@_gpu_option
@explain_permission_errors()
def disable(config_path: Path, node: str, gpus: tuple[int, ...]) -> None:
    """Turn MIG mode off, so that a GPU can go back to Gres=gpu.

    It refuses a GPU that has slices. On an A100 or A30, this resets the GPU.
    """
    _switch(MigModes.disable, config_path, node, gpus)


def _switch(
    switch: Callable[[MigModes, list[int]], list[Outcome]], config_path: Path, node: str, gpus: tuple[int, ...]
) -> None:
    config = load_config(config_path)
    indexes = listed_gpus(config, config_path, node, gpus)
    indexes = indexes if gpus else config.dedicated.indexes_on(node)
    outcomes = switch(MigModes(config, config_path.absolute(), node), indexes)
    for outcome in outcomes:
        click.echo(f"{node}: {outcome.text}", err=not outcome.is_done)
    sync_node(config, config_path, node)
    sys.exit(0 if all(outcome.is_done for outcome in outcomes) else 1)
