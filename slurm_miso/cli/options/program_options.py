"""The options that describe a user's program, for `run` and `rehearse`."""

from typing import Any

import click

from slurm_miso.cli.options import option_group, together
from slurm_miso.job import SAVED_EXIT
from slurm_miso.wrapper.program.spec import PRESETS, Spec, checked, parse_progress, parse_signal

# All that follows the program's name is the program's, with or without "--".
PASS_THROUGH = {"allow_interspersed_args": False}
command_argument = click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)

program_options = together(
    option_group(
        "Options for a program that does not use slurm_miso.job",
        click.option("--signal", metavar="NAME", help="The signal on which the program saves and exits, such as USR1."),
        click.option(
            "--saved-exit",
            type=click.IntRange(0, 255),
            default=SAVED_EXIT,
            show_default=True,
            metavar="STATUS",
            help="The program's exit status after it has saved on the signal.",
        ),
        click.option(
            "--saved-file",
            metavar="PATH",
            help="The checkpoint file, or a glob pattern. A save counts only if it writes such a file.",
        ),
        click.option(
            "--progress",
            metavar="REGEX",
            help="A pattern that finds the number of finished batches in the program's output, such as 'step (\\d+)'. "
            "A second group gives the total.",
        ),
        click.option(
            "--total", type=click.IntRange(1, 10**15), metavar="N", help="The program's total number of batches."
        ),
        click.option(
            "--preset",
            type=click.Choice(list(PRESETS), case_sensitive=False),
            help="Set the options above for a known program.",
        ),
    ),
    command_argument,
)


def spec_from(
    program: tuple[str, ...], signal: str | None, progress: str | None, preset: str | None, **rest: Any
) -> Spec:
    spec = Spec(
        program,
        signal=None if signal is None else parse_signal(signal),
        progress=None if progress is None else parse_progress(progress),
        **rest,
    )
    return checked(PRESETS[preset](spec) if preset else spec)
