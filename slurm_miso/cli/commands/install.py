import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from slurm_miso import catalogue
from slurm_miso.cli.options import GroupedCommand, option_group
from slurm_miso.cli.site_options import ABSOLUTE_PATH, explain_permission_errors, locate, location_options
from slurm_miso.errors import MisoError
from slurm_miso.site.install import Installation, InstallRequest, plan
from slurm_miso.site.manifest import ROLES


@click.command("install", cls=GroupedCommand)
@option_group(
    "What to install",
    click.option(
        "--role",
        "roles",
        type=click.Choice(ROLES),
        multiple=True,
        help="This machine's role. Repeat the option for several roles.  [default: controller and node]",
    ),
    click.option(
        "--gpus", multiple=True, metavar="NODES:INDEXES", help="The GPUs to manage, such as 'gpu[01-04]:0,1'."
    ),
    click.option(
        "--gpu-model",
        help=f"The GPU model to assume for nodes that have not reported theirs.  [default: {catalogue.DEFAULT_MODEL}]",
    ),
    click.option("--spool", type=ABSOLUTE_PATH, help="A directory that the controller and the nodes share."),
    click.option("--spool-owner", metavar="USER", help="The service account that will own a new spool."),
    click.option(
        "--hook-env",
        multiple=True,
        metavar="NAME=VALUE",
        help="An environment variable for the hooks, which inherit none from Slurm.",
    ),
)
@option_group(
    "Slurm's configuration",
    click.option(
        "--slurm-conf", type=ABSOLUTE_PATH, help="The path of slurm.conf.  [default: SLURM_CONF, or the usual places]"
    ),
    click.option("--edit-slurm", is_flag=True, help="Make the edits to Slurm's files, instead of only printing them."),
)
@location_options
@click.option("--dry-run", is_flag=True, help="Print a diff, and change nothing.")
@explain_permission_errors()
def command(
    prefix: Path | None,
    config_path: Path | None,
    gpus: tuple[str, ...],
    hook_env: tuple[str, ...],
    edit_slurm: bool,
    dry_run: bool,
    **rest: Any,
) -> None:
    """Install the configuration, hooks, spool and systemd units.

    Also prints the edits that Slurm's own files need.
    """
    prefix, config_path = locate(prefix, config_path)
    environment = dict(map(_variable, hook_env))
    installation = plan(InstallRequest(config_path, prefix, gpus=_listed(gpus), hook_environment=environment, **rest))
    if edit_slurm and not Path(installation.manifest.slurm_conf).exists():
        raise MisoError(f"there is no {installation.manifest.slurm_conf} to edit. Name Slurm's file with --slurm-conf.")
    if not dry_run:
        installation.write_own_files()
    for directory in installation.directories:
        click.echo(f"{'Would make' if dry_run else 'Made'} {directory}/")
    for change in installation.changes:
        click.echo(change.diff() if dry_run else f"{'Wrote' if change.after else 'Removed'} {change.path}\n", nl=False)
    if not (installation.directories or installation.changes):
        click.echo("slurm-miso's own files are up to date.")

    if installation.slurm_changes and edit_slurm and not dry_run:
        installation.edit_slurm()
        click.echo("\nMade these edits to Slurm's files. `slurm-miso uninstall` reverts them.")
    elif installation.slurm_changes and edit_slurm:
        click.echo("\nWould make these edits to Slurm's files.")
    elif installation.slurm_changes:
        click.echo(
            "\nSlurm's files need these edits. Make them as shown, including the marker comments, or add --edit-slurm."
        )
    else:
        click.echo("Slurm's files are up to date.")
    for change in installation.slurm_changes:
        click.echo(change.diff(), nl=False)
    for number, step in enumerate(_next_steps(installation, config_path), 1):
        click.echo("\nNext:\n" * (number == 1) + f"{number}. {step}")


def _listed(typed: tuple[str, ...]) -> dict[str, list[int]]:
    gpus: dict[str, list[int]] = {}
    for text in typed:
        match = re.fullmatch(r"([^:]+):([0-9]{1,3}(?:,[0-9]{1,3})*)", text)
        if not match:
            raise MisoError(f"--gpus {text}: expected NODES:INDEXES, as in gpu01:0 or 'gpu[01-04]:0,1'.")
        gpus[match[1]] = sorted({*gpus.get(match[1], ()), *map(int, match[2].split(","))})
    return gpus


def _variable(typed: str) -> tuple[str, str]:
    match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", typed)
    if not match:
        raise MisoError(f"--hook-env {typed}: expected NAME=VALUE, as in LD_LIBRARY_PATH=/opt/nvidia/lib.")
    return match[1], match[2]


def _next_steps(installation: Installation, config_path: Path) -> Iterator[str]:
    roles = installation.manifest.roles
    if not installation.config.managed:
        yield f"No GPU is managed yet. List one under [gpus] in {config_path}, and run this again."
    yield from installation.manual_steps
    if not (installation.changes or installation.slurm_changes):
        return
    if "node" in roles:
        yield "On each listed node: slurm-miso node enable-mig"
    if installation.slurm_changes:
        yield "Once every machine has slurm-miso and these edits, restart slurmctld and each slurmd."
    if "controller" in roles:
        yield "systemctl daemon-reload && systemctl enable slurm-miso && systemctl restart slurm-miso"
    yield "slurm-miso doctor"
