import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from slurm_miso import catalogue
from slurm_miso.cli.options import GroupedCommand, option_group
from slurm_miso.cli.options.installation_options import (
    ABSOLUTE_PATH,
    explain_permission_errors,
    locate,
    location_options,
    node_option,
)
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.install.gres.plan import how_to_drain
from slurm_miso.install.install import Installation, InstallRequest, plan
from slurm_miso.install.manifest import ROLES
from slurm_miso.install.watch_only import only_watches
from slurm_miso.model.words import counted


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
        "--pool",
        multiple=True,
        metavar="NODES[:INDEXES]",
        help="The nodes whose GPUs stay Slurm's, and are borrowed while slices are wanted.  "
        "[default: all that gres.conf gives GPUs, unless --gpus is used]",
    ),
    click.option(
        "--gpus",
        multiple=True,
        metavar="NODES:INDEXES",
        help="The GPUs to take from Slurm and dedicate to slices, such as 'gpu[01-04]:0,1'.",
    ),
    click.option(
        "--gpu-model",
        help=f"The model of GPUs that are not recognised while MIG is off.  [default: {catalogue.DEFAULT_MODEL}]",
    ),
    node_option,
    click.option("--spool", type=ABSOLUTE_PATH, help="A directory that the controller and the nodes share."),
    click.option(
        "--spool-owner",
        metavar="USER",
        help="Who will own a new spool, where SlurmUser is root.",
    ),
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
    pool: tuple[str, ...],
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
    whole_nodes: dict[str, list[int]] = {nodes: [] for nodes in pool if ":" not in nodes}
    rest |= {"gpus": _listed("--gpus", gpus), "pool": _listed("--pool", [it for it in pool if ":" in it]) | whole_nodes}
    installation = plan(InstallRequest(config_path, prefix, hook_environment=environment, **rest))
    if edit_slurm and not Path(installation.manifest.slurm_conf).exists():
        raise MisoError(f"there is no {installation.manifest.slurm_conf} to edit. Name Slurm's file with --slurm-conf.")
    if not dry_run:
        installation.write_own_files()
    _report_own_files(installation, dry_run)
    if not edit_slurm and only_watches(installation.config, Path(installation.manifest.slurm_conf)):
        click.echo("No GPU is managed yet, so Slurm's files stay as they are, and jobs can only be watched.")
        _print_steps(_steps_to_watch(config_path))
        return

    edits_now = edit_slurm and not dry_run
    if edits_now:
        installation.edit_slurm()
    click.echo(_heading_of_edits(installation, edit_slurm, dry_run))
    for change in installation.slurm_changes:
        click.echo(change.diff(), nl=False)
    if edits_now and installation.gres.loaded:
        click.echo(f"Resumed {','.join(installation.gres.loaded)}: Slurm now runs with the new GRES.")
    _print_steps(list(_next_steps(installation, config_path, edits_now)))
    if installation.gres.dangers:
        sys.exit(1)


def _print_steps(steps: list[str]) -> None:
    if steps:
        click.echo("\nNext:")
    for number, step in enumerate(steps, 1):
        click.echo(f"{number}. {step}")


def _report_own_files(installation: Installation, dry_run: bool) -> None:
    for directory in installation.directories:
        click.echo(f"{'Would make' if dry_run else 'Made'} {directory}/")
    for handover in installation.handovers:
        click.echo(f"{'Would give' if dry_run else 'Gave'} {handover.directory}/ to {handover.owner.pw_name}")
    for change in installation.changes:
        if dry_run:
            click.echo(change.diff(), nl=False)
        else:
            click.echo(f"{'Wrote' if change.after else 'Removed'} {change.path}")
    if not (installation.directories or installation.handovers or installation.changes):
        click.echo("slurm-miso's own files are up to date.")


def _heading_of_edits(installation: Installation, edit_slurm: bool, dry_run: bool) -> str:
    if not installation.slurm_changes:
        exception = ", apart from the nodes below" if installation.gres.left else ""
        return f"Slurm's files are up to date{exception}."
    if not edit_slurm:
        return "\nSlurm's files need these edits. Make them as shown, with the marker comments, or add --edit-slurm."
    if dry_run:
        return "\nWould make these edits to Slurm's files."
    return "\nMade these edits to Slurm's files. `slurm-miso uninstall` reverts them."


def _listed(option: str, typed: Iterable[str]) -> dict[str, list[int]]:
    gpus: dict[str, list[int]] = {}
    for text in typed:
        match = re.fullmatch(r"([^:]+):([0-9]{1,3}(?:,[0-9]{1,3})*)", text)
        if not match:
            raise MisoError(f"{option} {text}: expected NODES:INDEXES, as in gpu01:0 or 'gpu[01-04]:0,1'.")
        gpus[match[1]] = sorted({*gpus.get(match[1], ()), *map(int, match[2].split(","))})
    return gpus


def _variable(typed: str) -> tuple[str, str]:
    match = re.fullmatch(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", typed)
    if not match:
        raise MisoError(f"--hook-env {typed}: expected NAME=VALUE, as in LD_LIBRARY_PATH=/opt/nvidia/lib.")
    return match[1], match[2]


def _steps_to_watch(config_path: Path) -> list[str]:
    return [
        "On each GPU node, once it is installed: systemctl daemon-reload && systemctl enable --now slurm-miso-watch",
        "slurm-miso doctor",
        f"To give jobs slices, list a GPU under [pool] or [gpus] in {config_path}, and run this again.",
    ]


def _next_steps(installation: Installation, config_path: Path, has_edited: bool) -> Iterator[str]:
    gres = installation.gres
    yield from gres.dangers
    if not installation.config.managed:
        yield f"No GPU is managed yet. List one under [pool] or [gpus] in {config_path}, and run this again."
    yield from installation.manual_steps
    yield from gres.left
    if gres.dangers:
        return
    if gres.changing and not has_edited:
        yield f"Before you make these edits by hand, {how_to_drain(','.join(gres.changing))}. --edit-slurm does that."
    if installation.slurm_changes or gres.unloaded:
        yield "Copy Slurm's files to every machine. Stop slurmctld, restart each slurmd, and start slurmctld."
    drained = [*gres.changing, *gres.unloaded]
    if not has_edited:
        drained += gres.loaded
    if drained:
        yield f"On the controller, run `slurm-miso install --edit-slurm` again, which resumes {','.join(drained)}."
    if installation.changes or installation.slurm_changes or gres.loaded:
        yield from _steps_to_start(installation, config_path)


def _steps_to_start(installation: Installation, config_path: Path) -> Iterator[str]:
    config, roles, surveyed = installation.config, installation.manifest.roles, installation.surveyed
    off = [(node, card.index) for node, cards in surveyed.items() for card in cards if card.tokens and not card.mig]
    if (config.dedicated or not config.pool) and ("controller" in roles or set(off) & set(config.dedicated)):
        yield "Once Slurm runs with the new GRES, on each node under [gpus]: slurm-miso node enable-mig"
    if "controller" in roles and config.pool:
        yield _lease_needs(config, config_path)
    if "controller" in roles:
        yield "systemctl daemon-reload && systemctl enable slurm-miso && systemctl restart slurm-miso"
    yield "slurm-miso doctor"


def _lease_needs(config: Config, config_path: Path) -> str:
    user, most = config.lease_user or "the spool's owner", config.max_leases or len(config.pooled)
    return (
        f"Check [pool] in {config_path}: it lists {counted(len(config.pooled), 'GPU')}. Each is borrowed by a job of "
        f"{user}, who must exist on the nodes, have an association if Slurm requires one, and be allowed "
        f"{counted(most, 'one-GPU job')} of {config.lease_s / 60:g} minutes at once. "
        "To use another user, set lease_user."
    )
