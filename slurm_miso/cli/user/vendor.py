import shutil
from pathlib import Path

import click

from slurm_miso import job


@click.command("vendor")
@click.argument("directory", default=".", type=click.Path(exists=True, file_okay=False, path_type=Path))
def command(directory: Path) -> None:
    """Copy `slurm_miso.job` into DIRECTORY, beside a script that is to import it inside a container."""
    source, target = Path(job.__file__).parent, directory / "slurm_miso" / "job"
    if source.resolve() != target.resolve():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
    click.echo(f"wrote {target}")
