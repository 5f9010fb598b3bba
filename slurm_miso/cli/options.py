"""Options that several commands share."""

from pathlib import Path

import click

config_option = click.option(
    "--config",
    "config_path",
    type=click.Path(path_type=Path),
    envvar="SLURM_MISO_CONF",
    default="/etc/slurm-miso/slurm-miso.toml",
    show_default=True,
    show_envvar=True,
    help="The site's configuration.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON value and nothing else.")
