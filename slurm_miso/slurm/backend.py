"""Chooses how the daemon talks to Slurm."""

from slurm_miso.config import Config
from slurm_miso.errors import unknown_choice
from slurm_miso.slurm import Slurm
from slurm_miso.slurm.commands import SlurmCommands

BACKENDS = ("auto", "commands", "pyslurm")


def connect(config: Config) -> Slurm:
    if config.slurm_backend not in BACKENDS:
        raise unknown_choice("slurm_backend", config.slurm_backend, BACKENDS)
    return SlurmCommands()
