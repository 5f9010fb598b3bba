from typing import Any

import click

from slurm_miso.cli.options import GroupedCommand
from slurm_miso.cli.options.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.wrapper import entry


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
@program_options
def command(**options: Any) -> None:
    """Run PROGRAM so that it can be measured and resized.

    In a job without a slice, PROGRAM still saves when Slurm preempts the job. Outside Slurm, it simply runs.
    """
    entry.run(spec_from(**options))
