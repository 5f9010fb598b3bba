"""Finds the card that Slurm gave a lease. Slurm names it by its position among the node's `gpu` GRES."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model import hostlist
from slurm_miso.model.lease import LEASE_COMMENT
from slurm_miso.nvidia import driver
from slurm_miso.slurm.gres_conf import GresConf
from slurm_miso.slurm.leases import lease_uids, lease_user
from slurm_miso.slurm.shell import Shell


def leased_gpus(config: Config, node: str, environment: Mapping[str, str]) -> list[driver.WholeGpu]:
    """Empty if the job is no lease. `environment` is the one that Slurm gave the prolog."""
    uid = int(environment["SLURM_JOB_UID"])
    if uid != lease_user(config).pw_uid and uid not in lease_uids(config):  # only the second needs the spool
        return []
    comment, positions = _comment_and_gpus(environment)
    if not f"{comment} ".startswith(f"{LEASE_COMMENT} ") or not positions:
        return []
    return gpus_at(config, node, positions, environment)


def gpus_at(config: Config, node: str, positions: str, environment: Mapping[str, str]) -> list[driver.WholeGpu]:
    """`positions` is a list such as "0,2-3"."""
    files = GresConf.read(Path(environment.get("SLURM_CONF", "/etc/slurm/slurm.conf")))
    gpus = _reachable_gpus()
    offered = sorted(gpu.minor for gpu in gpus if (node, gpu.index) not in config.dedicated)
    minors = files.gpu_minors(node) or list[int | None](offered)
    given = [minor for at, minor in enumerate(minors) if str(at) in hostlist.expand(f"[{positions}]")]
    if found := [gpu for gpu in gpus if gpu.minor in given]:
        return found
    raise MisoError(f"the driver lists no card that matches Slurm's GPU {positions} in {files.gres.path}")


def _comment_and_gpus(environment: Mapping[str, str]) -> tuple[str, str]:
    """With PrologFlags=RunInJob the environment has neither, so the controller is asked."""
    if "SLURM_JOB_COMMENT" in environment:
        return environment["SLURM_JOB_COMMENT"], environment.get("SLURM_JOB_GPUS", "")
    shown = Shell().run("scontrol", "--details", "show", "job", environment["SLURM_JOB_ID"])
    comment = re.search(r"(?m)^ +Comment=(.*?) *$", shown)
    held = re.search(r"CPU_IDs=.* GRES=(?:\S*,)?gpu\b[^(\s]*\(IDX:([^)]*)\)", shown)
    return comment[1] if comment else "", held[1] if held else ""


def _reachable_gpus() -> list[driver.WholeGpu]:
    gpus = []
    with driver.session():
        for index in range(driver.gpu_count()):
            with suppress(driver.DriverError):  # a lost GPU must not keep the others from being borrowed
                gpus.append(driver.whole_gpu(index))
    return gpus
