from typing import Any

import click

from slurm_miso.cli.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.runner import entry


@click.command("run", context_settings=PASS_THROUGH)
@click.option("--stage", default="", metavar="NAME", help="Once it has finished, later runs of the job skip it.")
@program_options
def command(**options: Any) -> None:
    """Run PROGRAM so that it can be measured and resized. Outside a MIG job, just run it."""
    entry.run(spec_from(**options))
