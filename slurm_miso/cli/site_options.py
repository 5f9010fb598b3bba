"""Where `install` and `uninstall` work."""

import os
from pathlib import Path

import click

from slurm_miso.cli.options import together
from slurm_miso.site.manifest import CONFIG_NAME

ABSOLUTE_PATH = click.Path(path_type=Path, resolve_path=True)

location_options = together(
    click.option("--prefix", type=ABSOLUTE_PATH, help="Work under this directory.  [default: SLURM_MISO_PREFIX, or /]"),
    click.option(
        "--config",
        "config_path",
        type=ABSOLUTE_PATH,
        help=f"The configuration; the hooks lie beside it.  [default: SLURM_MISO_CONF, or PREFIX/{CONFIG_NAME}]",
    ),
)


def locate(prefix: Path | None, config_path: Path | None) -> tuple[Path | None, Path]:
    """A typed --prefix outranks the environment, so that it never leads to another installation."""
    if not prefix:
        named = (os.environ.get(name) for name in ("SLURM_MISO_PREFIX", "SLURM_MISO_CONF"))
        prefix, inherited = (Path(name).absolute() if name else None for name in named)
        config_path = config_path or inherited
    return prefix, config_path or (prefix or Path("/")) / CONFIG_NAME
