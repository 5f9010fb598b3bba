import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from slurm_miso import catalogue
from slurm_miso.cli.options import GroupedCommand, echo_json, json_option, option_group
from slurm_miso.cli.options.installation_options import (
    ABSOLUTE_PATH,
    explain_permission_errors,
    locate,
    location_options,
    node_option,
)
from slurm_miso.errors import MisoError
from slurm_miso.install.install import InstallRequest, plan
from slurm_miso.install.manifest import ROLES
from slurm_miso.install.report import InstallReport

OUT_OF_DATE = 3  # 1 is any error, and 2 a wrong option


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
    click.option(
        "--fragments",
        "as_fragments",
        is_flag=True,
        help="Never edit the site's own files. Write slurm-miso.conf and gres-miso.conf for them to include, and print "
        "the lines that they need.",
    ),
)
@location_options
@click.option("--dry-run", is_flag=True, help="Print a diff, and change nothing.")
@click.option(
    "--check", is_flag=True, help=f"Like --dry-run, and exit with status {OUT_OF_DATE} if anything is left to do."
)
@json_option
@explain_permission_errors()
def command(
    prefix: Path | None,
    config_path: Path | None,
    gpus: tuple[str, ...],
    pool: tuple[str, ...],
    hook_env: tuple[str, ...],
    edit_slurm: bool,
    dry_run: bool,
    check: bool,
    as_json: bool,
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
    slurm_conf = Path(installation.manifest.slurm_conf)
    edit_slurm = edit_slurm or rest["as_fragments"]
    if edit_slurm and not slurm_conf.exists():
        raise MisoError(f"there is no {slurm_conf} to edit. Name Slurm's file with --slurm-conf.")
    report = InstallReport(installation, edits_slurm=edit_slurm, is_dry_run=dry_run or check)
    if not report.is_dry_run:
        installation.write_own_files()
    if report.has_edited:
        installation.edit_slurm()
    if as_json:
        echo_json(report.as_json())
    else:
        click.echo("\n".join(report.lines()))
    if report.dangers:
        sys.exit(1)
    if check and not report.was_up_to_date:
        sys.exit(OUT_OF_DATE)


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
