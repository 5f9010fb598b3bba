"""Recognises a site that is still set up as the first release left it, which this release cannot work with."""

from pathlib import Path

from slurm_miso.install.slurm_files.undo import HOOK_KEYS
from slurm_miso.slurm.conf_files import ConfFile
from slurm_miso.slurm.gres_conf import GresConf
from slurm_miso.slurm.gres_syntax import counts_of

UPGRADE_STEP = 'Upgrade to commit e6250e5 first, as "From the first release" in CHANGELOG.md describes.'


def what_remains(slurm_conf: Path, hooks: Path) -> str:
    """What slurm.conf still has of the first release, or an empty string."""
    files = GresConf.read(slurm_conf)
    found = []
    if keys := keys_that_name_hooks(files.conf, hooks):
        found.append(f"the first release's hooks ({', '.join(keys)})")
    if nodes := [node for node, gres in files.gres_of.items() if "" in counts_of(gres, "mig")]:
        found.append(f"the first release's `mig` GRES, which names no GPU (on {','.join(nodes)})")
    return f"{slurm_conf} still has {' and '.join(found)}" if found else ""


def keys_that_name_hooks(conf: ConfFile, hooks: Path) -> list[str]:
    return [key for key in HOOK_KEYS if conf.value(key).startswith(f"{hooks}/")]
