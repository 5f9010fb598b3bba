"""Why a managed GPU must not be cut. `install` asks before it changes a node, and the node itself asks at each sync."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.node.records import RecordFile
from slurm_miso.nvidia import driver
from slurm_miso.nvidia.driver import Reset
from slurm_miso.slurm.conf_files import FETCHED_CONF, ConfFile
from slurm_miso.slurm.gres_conf import GresConf

_DEDICATE = "dedicate it by moving it from [pool] to [gpus]"


def for_reset(config: Config, index: int, reset: Reset) -> str:
    """Why a GPU must not be pooled, or an empty string."""
    if reset is Reset.IMPOSSIBLE:
        return (
            f"GPU {index} changes its MIG mode by a reset, which in a virtual machine can leave it unusable until a "
            f"reboot. To use it, {_DEDICATE}."
        )
    if reset is Reset.NEEDED and not config.pool_ampere:
        return (
            f"GPU {index} would be reset twice for each lease, which a monitoring agent can block. "
            f"Set pool_ampere = true once `slurm-miso doctor --hardware --gpu {index}` has passed, or {_DEDICATE}."
        )
    return ""


def for_mixing(config: Config, conf: ConfFile, *, whole: int, pooled: int, dedicated: int) -> str:
    """Why a node must not have whole and cut GPUs at once, or an empty string. `whole` counts the pooled ones too."""
    mixes = (dedicated and whole) or (pooled and whole > 1)
    if not (mixes and config.require_constrain_devices) or constrains_devices(conf):
        return ""
    return (
        "whole-GPU jobs could open a GPU that is in MIG mode, and CUDA may then find no device for them, or another "
        "job's. Set TaskPlugin=task/cgroup in slurm.conf and ConstrainDevices=yes in cgroup.conf."
    )


def for_lending(files: GresConf, node: str) -> str:
    """Why Slurm's settings rule out a lease on the node, or an empty string."""
    if files.detects_with_nvml(node):
        return (
            f"AutoDetect={files.autodetect(node)} counts slices as GPUs, so a restart of slurmd under a lease would "
            "drain the node. Run `slurm-miso install --edit-slurm` on the controller."
        )
    if _runs_spank_in_a_user_namespace(files.conf):
        return (
            "with SlurmdParameters=contain_spank, a lease would end inside its job's user namespace, where MIG mode "
            "cannot be changed. Remove contain_spank, or remove CLONE_NEWUSER from namespace.yaml."
        )
    return ""


def constrains_devices(conf: ConfFile) -> bool:
    cgroups = ConfFile(conf.path.with_name("cgroup.conf"))
    is_on = cgroups.value("ConstrainDevices").lower() in ("yes", "true", "up", "1")
    has_plugin = "cgroup" in conf.value("TaskPlugin").lower()
    return is_on and cgroups.value("CgroupPlugin").lower() != "disabled" and has_plugin


def _runs_spank_in_a_user_namespace(conf: ConfFile) -> bool:
    namespaces = conf.path.with_name("namespace.yaml")
    if "contain_spank" not in conf.value("SlurmdParameters").lower() or "linux" not in conf.value("NamespaceType"):
        return False
    lines = namespaces.read_text(errors="replace").splitlines() if namespaces.exists() else []
    return any("CLONE_NEWUSER" in line.partition("#")[0].upper() for line in lines)


def update(config: Config, node: str, slurm_conf: str | None) -> None:
    """Records the node's refusals for its hooks, which have no time to read Slurm's files."""
    pooled, dedicated = config.pooled.indexes_on(node), config.dedicated.indexes_on(node)
    try:
        found = _for_settings(config, node, GresConf.read(_found(slurm_conf)), pooled, dedicated)
    except (MisoError, OSError) as error:
        found = dict.fromkeys([*pooled, *dedicated], f"Slurm's files cannot be checked: {error}")
    with RecordFile(config.node_dir_of(node)).editing() as contents:
        with suppress(driver.DriverError), driver.session():  # the node's report names a GPU that cannot be opened
            for index in pooled:
                with suppress(driver.DriverError):
                    found[index] = found[index] or for_reset(config, index, driver.reset_of(index))
        contents.refusals = {index: why for index, why in found.items() if why}


def _for_settings(
    config: Config, node: str, files: GresConf, pooled: Collection[int], dedicated: Collection[int]
) -> dict[int, str]:
    whole = max(len(pooled), sum(files.gpus(node).values()))
    mixing = for_mixing(config, files.conf, whole=whole, pooled=len(pooled), dedicated=len(dedicated))
    return dict.fromkeys(dedicated, mixing) | dict.fromkeys(pooled, mixing or for_lending(files, node))


def _found(slurm_conf: str | None) -> Path:
    usual = Path(slurm_conf or "/etc/slurm/slurm.conf")
    return FETCHED_CONF if FETCHED_CONF.exists() and not usual.exists() else usual
