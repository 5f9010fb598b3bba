from typing import Any

import click

from slurm_miso.cli.options import GroupedCommand
from slurm_miso.cli.options.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.wrapper import entry
from slurm_miso.wrapper.program.spec import parse_interval


@click.command("run", cls=GroupedCommand, context_settings=PASS_THROUGH)
@click.option(
    "--stage",
    default="",
    metavar="NAME",
    help="Name this step of the script. Once PROGRAM has succeeded, a restarted job skips the step.",
)
@click.option(
    "--rerunnable",
    is_flag=True,
    help="Vouch that the batch script is safe to run again from the top, so that its lines are not checked.",
)
@click.option(
    "--continue",
    "periods",
    type=click.IntRange(0, 1000),
    default=0,
    metavar="N",
    help="At the time limit, save and requeue the job, up to N times, until PROGRAM ends.",
)
@click.option(
    "--save-every",
    metavar="TIME",
    help="The time between two saves, such as 30m, or `never`. By default, saving takes at most 1% of the time.",
)
@program_options
def command(save_every: str | None, **options: Any) -> None:
    """Run PROGRAM so that it outlasts a crash and the job's time limit, and can be resized.

    This works in any batch job on one node, with or without a slice. Outside Slurm, PROGRAM simply runs.
    """
    save_every_s = None if save_every is None else parse_interval(save_every)
    entry.run(spec_from(save_every_s=save_every_s, **options))
