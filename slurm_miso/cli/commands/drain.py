from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.daemon.operator import Operator
from slurm_miso.model.controls import Drain


@click.command("drain")
@config_option
@click.argument("targets", metavar="NODE[:GPU]...", nargs=-1, required=True)
@click.option("--reason", default="", help="Shown by `status`.")
@click.option("--move", is_flag=True, help="Also move the jobs that can save. Otherwise they finish where they are.")
def command(config_path: Path, targets: tuple[str, ...], reason: str, move: bool) -> None:
    """Start no more jobs on these nodes or GPUs, such as gpu[01-04] or gpu01:2."""
    drain = Drain(" ".join(reason.split()), move)
    for node, gpu in Operator(load_config(config_path)).set_drained(targets, drain):
        click.echo(f"{node}:{gpu} is drained.")
