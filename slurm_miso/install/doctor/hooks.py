"""Checks that Slurm runs slurm-miso's hooks, through the SPANK plugin."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_miso.install import first_release, plugin
from slurm_miso.install.changes import read_file
from slurm_miso.install.doctor.context import CheckContext
from slurm_miso.install.doctor.findings import Findings, failed, warning
from slurm_miso.install.doctor.settings import REINSTALL
from slurm_miso.install.files import HOOKS
from slurm_miso.model.messages import MISSING_HOOKS, HookState

_MAX_INCLUDE_DEPTH = 8


def hooks(context: CheckContext) -> Findings:
    """each managed node runs slurm-miso's hooks, and does so before a container starts"""
    plugstack = plugin.plugstack_path(context.slurm_conf)
    lines = list(_plugstack_lines(plugstack, context.hooks))
    ours = next((number for number, line in enumerate(lines) if f"{context.hooks}/" in line), None)
    pyxis = next((number for number, line in enumerate(lines) if "pyxis" in line), None)
    if remains := first_release.what_remains(context.slurm_conf, context.hooks):
        yield failed(remains, first_release.UPGRADE_STEP)
    elif ours is None:
        yield failed(f"{plugstack} does not include slurm-miso's plugin", REINSTALL)
    if pyxis is not None and ours is not None and pyxis < ours:
        yield failed(
            f"{plugstack} loads pyxis before slurm-miso's plugin, so a container does not get its slice",
            f"Make this its first line: {plugin.include_line(context.hooks)}",
        )
    for report in filter(None, map(context.spool.read_node, context.nodes)):
        if report.hooks is HookState.MISSING:
            yield failed(
                f"{report.node}: {MISSING_HOOKS}",
                f"On {report.node}: run `slurm-miso install`, and restart slurmd. If Slurm has been upgraded, first "
                "install a deb or an RPM that was built for it.",
            )
    for path in (context.hooks / name for name in HOOKS):
        if not os.access(path, os.X_OK):
            yield failed(f"{path} is missing, or cannot be run", "Run `slurm-miso install`.")


def prolog_flags(context: CheckContext) -> Findings:
    """slurmd runs SPANK prologs and epilogs"""
    listed = context.settings.get("PrEpPlugins", "")
    if listed and "script" not in listed:
        yield failed(f"PrEpPlugins={listed} turns off every prolog and epilog", "Add prep/script to it.")
    if "runinjob" in context.settings["PrologFlags"].lower():
        yield warning(
            "with PrologFlags=RunInJob, every job on a managed node costs one call to the controller",
            "Remove RunInJob if the site's prolog does not need it. MIG jobs work either way.",
        )


def _plugstack_lines(path: Path, hooks: Path, depth: int = 0) -> Iterator[str]:
    """The lines in the order of loading. Our own include is not followed, since only GPU nodes have its file."""
    file = read_file(path) if depth < _MAX_INCLUDE_DEPTH else None
    for line in (line.partition("#")[0].strip() for line in (file.text if file else "").splitlines()):
        included = re.fullmatch(r"(?i)include\s+(\S+)", line)
        if not included or f"{hooks}/" in line:
            yield line
            continue
        for name in sorted(glob.glob(str(path.parent / included[1]))):  # noqa: PTH207 (the pattern is absolute)
            yield from _plugstack_lines(Path(name), hooks, depth + 1)
