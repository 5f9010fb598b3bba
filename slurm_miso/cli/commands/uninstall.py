from pathlib import Path

import click

from slurm_miso.cli.site_options import locate, location_options
from slurm_miso.site.uninstall import Removal


@click.command("uninstall")
@location_options
@click.option("--wait", is_flag=True, help="Wait for the running MIG jobs to end, and then finish.")
@click.option("--offline", is_flag=True, help="Only restore the files, for when the controller will not start.")
@click.option("--dry-run", is_flag=True, help="Say what would become of each job and file, and change nothing.")
def command(prefix: Path | None, config_path: Path | None, wait: bool, offline: bool, dry_run: bool) -> None:
    """Take slurm-miso out of the cluster. Running jobs finish, waiting ones are held, and none is cancelled."""
    removal = Removal(locate(prefix, config_path)[1], click.echo, offline=offline)
    if dry_run:
        removal.rehearse()
    else:
        removal.run(wait=wait)
