from pathlib import Path

import click

from slurm_miso.cli.operator import Operator
from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.model.controls import Drain


@click.command("drain")
@config_option
@click.argument("targets", metavar="NODE[:GPU]...", nargs=-1, required=True)
@click.option("--reason", default="", help="The reason, which `slurm-miso status` shows.")
@click.option(
    "--move", is_flag=True, help="Also move away the running jobs that can save. By default they finish where they are."
)
def command(config_path: Path, targets: tuple[str, ...], reason: str, move: bool) -> None:
    """Stop starting MIG jobs on some nodes or GPUs.

    Name nodes as in gpu[01-04], or one GPU as in gpu01:2.
    """
    operator = Operator(load_config(config_path))
    for node, gpu in operator.set_drained(targets, Drain(" ".join(reason.split()), move)):
        click.echo(f"{node}:{gpu} is drained.")
    if move:
        when = "after `slurm-miso resume`, since moves are paused" if operator.is_paused() else "now"
        click.echo(f"Jobs that can save are moved off {when}. Pinned ones finish where they are.")
