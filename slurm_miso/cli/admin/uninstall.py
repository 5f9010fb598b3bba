from pathlib import Path

import click

from slurm_miso.cli.options import echo_json, json_option
from slurm_miso.cli.options.installation_options import locate, location_options, node_option
from slurm_miso.install.removal.uninstall import Removal


@click.command("uninstall")
@location_options
@node_option
@click.option("--wait", is_flag=True, help="Wait for the running MIG jobs to end, then complete the removal.")
@click.option("--offline", is_flag=True, help="Only restore the files. Use this when slurmctld will not start.")
@click.option("--dry-run", is_flag=True, help="Print what would happen to each job and file, and change nothing.")
@json_option
def command(
    prefix: Path | None, config_path: Path | None, node: str, wait: bool, offline: bool, dry_run: bool, as_json: bool
) -> None:
    """Remove slurm-miso from the cluster without cancelling a job.

    Running MIG jobs finish, and waiting ones are held. Each GPU goes back to Gres=gpu once it is out of MIG mode.
    """
    said: list[str] = []
    removal = Removal(
        locate(prefix, config_path)[1], said.append if as_json else click.echo, node=node, offline=offline
    )
    awaited = None
    if dry_run:
        removal.dry_run()
    else:
        awaited = removal.run(wait=wait)
    if as_json:
        echo_json({"waits_for": awaited, "messages": said, "shared_files": removal.shared_files()})
