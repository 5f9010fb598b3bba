import shutil
from pathlib import Path

import click

from slurm_miso.cli.options import config_option
from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.site.files import Site, write_files


@click.command("hooks")
@config_option
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
def command(config_path: Path, directory: Path) -> None:
    """Write the hooks and the Lua into DIRECTORY, and print the lines that slurm.conf needs."""
    config, squeue = load_config(config_path), shutil.which("squeue")
    if not squeue:
        raise MisoError("squeue is not on the PATH, and the hooks must be told where it is.")
    site = Site(config, config_path.absolute(), directory.absolute(), Path(squeue).parent)
    files = site.hook_files()
    for path in files:
        if path.exists() and not (directory / "slurm_miso.lua").exists():
            raise MisoError(f"{path} exists, and is not ours. Give the hooks a directory of their own.")
    write_files(files)
    click.echo(site.slurm_lines(), nl=False)
