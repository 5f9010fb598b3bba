"""A site may only watch its jobs. It then needs no edit of Slurm's files, no hook and no daemon."""

from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.model.cluster import LICENCE
from slurm_miso.slurm.conf_files import ConfFile


def only_watches(config: Config, slurm_conf: Path) -> bool:
    """False for a site that lists no GPU, but whose Slurm has been set up for slices."""
    return not (config.managed or config.routes or LICENCE in ConfFile(slurm_conf).value("Licenses"))
