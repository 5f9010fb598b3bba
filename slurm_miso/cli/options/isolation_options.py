"""The options of `rehearse` and `calibrate` that say where a program writes."""

from pathlib import Path

import click

from slurm_miso.cli.options import option_group

isolation_options = option_group(
    "Options for protecting your files",
    click.option(
        "--isolate",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        multiple=True,
        metavar="DIR",
        help="A directory of results, for when the program cannot write there otherwise. "
        "The real directory is not changed. Can be repeated.",
    ),
    click.option(
        "--copy", is_flag=True, help="Copy the working directory's small subdirectories, so that they can be renamed."
    ),
)
