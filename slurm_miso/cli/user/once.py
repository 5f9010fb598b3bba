import click

from slurm_miso.cli.options.program_options import PASS_THROUGH, command_argument
from slurm_miso.wrapper import entry
from slurm_miso.wrapper.program.spec import require_program


@click.command("once", context_settings=PASS_THROUGH)
@command_argument
def command(program: tuple[str, ...]) -> None:
    """Run PROGRAM, unless an earlier run of this job has finished it. A resize reruns the script from the top."""
    require_program(program)
    entry.once(program)
