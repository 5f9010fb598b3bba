"""The options that describe a user's program, for `run` and `rehearse`."""

from typing import Any

import click

from slurm_miso.cli.options import together
from slurm_miso.job import SAVED_EXIT
from slurm_miso.runner.spec import PRESETS, Spec, checked, parse_progress, parse_signal

# All that follows the program's name is the program's, with or without "--".
PASS_THROUGH = {"allow_interspersed_args": False}
command_argument = click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED)

program_options = together(
    click.option("--signal", metavar="NAME", help="The program saves and exits on this signal, such as USR1."),
    click.option(
        "--saved-exit",
        type=click.IntRange(0, 255),
        default=SAVED_EXIT,
        show_default=True,
        metavar="STATUS",
        help="Its exit status after such a save.",
    ),
    click.option("--saved-file", metavar="PATH", help="A save counts only if it has written this file, or pattern."),
    click.option(
        "--progress",
        metavar="REGEX",
        help="Finds the batches done in its output, as in 'step (\\d+)'. A second group gives the total.",
    ),
    click.option("--total", type=click.IntRange(1, 10**15), metavar="N", help="Its batches over all runs."),
    click.option(
        "--preset",
        type=click.Choice(list(PRESETS), case_sensitive=False),
        help="All of the above, for a known program.",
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
