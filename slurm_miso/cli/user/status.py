import time
from contextlib import suppress
from pathlib import Path

import click
from rich.console import Console
from rich.live import Live

from slurm_miso.cli.options import config_option, echo_json, json_option
from slurm_miso.cli.status.facts import gather
from slurm_miso.cli.status.render import render
from slurm_miso.config import load_config
from slurm_miso.slurm.commands import SlurmCommands

_WATCH_S = 2.0
_PIPED_COLUMNS = 200


@click.command("status")
@config_option
@json_option
@click.option("--watch", is_flag=True, help="Refresh the display until you press Ctrl-C.")
def command(config_path: Path, as_json: bool, watch: bool) -> None:
    """Show each GPU's slices and lease, what Slurm has drained or reserved, and why each MIG job is in its state."""
    if as_json and watch:
        raise click.UsageError("--json prints one value, so it cannot be used with --watch.")
    config, slurm = load_config(config_path), SlurmCommands()
    status = gather(config, slurm.jobs(), slurm.node_notes())
    console = Console() if Console().is_terminal else Console(width=_PIPED_COLUMNS)
    if as_json:
        echo_json(status)
    elif watch:
        with suppress(KeyboardInterrupt), Live(render(status), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(_WATCH_S)
                live.update(render(gather(config, slurm.jobs(), slurm.node_notes())), refresh=True)
    else:
        console.print(render(status))
