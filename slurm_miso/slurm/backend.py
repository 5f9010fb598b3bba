"""Chooses how the daemon talks to Slurm."""

import logging
import os
import re
from collections.abc import Mapping
from importlib.util import find_spec

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.library import SlurmLibrary

log = logging.getLogger(__name__)


def connect(config: Config, environment: Mapping[str, str] = os.environ) -> SlurmCommands:
    """Works even while slurmctld is down."""
    if config.slurm_backend == "commands" or (config.slurm_backend == "auto" and not find_spec("pyslurm")):
        return SlurmCommands(environment)
    try:
        return _matching_library(environment)
    except MisoError as error:
        if config.slurm_backend == "pyslurm":
            raise MisoError(f'slurm_backend is "pyslurm", but {error}. Fix that, or set it to "auto".') from error
        log.warning("using Slurm's commands, since %s", error)
        return SlurmCommands(environment)


def _matching_library(environment: Mapping[str, str]) -> SlurmLibrary:
    if not find_spec("pyslurm"):
        raise MisoError("pyslurm is not installed")
    library = SlurmLibrary(environment)
    installed, built_for = release_of(library.shell.run("sinfo", "--version")), release_of(library.version())
    if installed != built_for:
        raise MisoError("pyslurm is for Slurm {}.{:02}, and this is {}.{:02}".format(*built_for, *installed))
    return library


def release_of(version: str) -> tuple[int, ...]:
    """(24, 11) for "slurm-wlm 24.11.5"."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
