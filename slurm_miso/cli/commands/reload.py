from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.daemon.operator import Operator
from slurm_miso.daemon.settings import Settings


@click.command("reload")
@config_option
def command(config_path: Path) -> None:
    """Check the configuration, and have the daemon read it again. A bad one changes nothing."""
    Operator(Settings.load(config_path).config).reload()
    click.echo("The daemon has the new configuration in force.")
