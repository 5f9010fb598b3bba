from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.daemon.settings import Settings


@click.command("reload")
@config_option
def command(config_path: Path) -> None:
    """Make the daemon read its configuration again.

    The configuration is checked first. If it has an error, the daemon keeps the one that it has.
    """
    Operator(Settings.load(config_path).config).reload()
    click.echo("The daemon is now using the new configuration.")
