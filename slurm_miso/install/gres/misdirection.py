"""With `require_constrain_devices = false`: checks that Slurm would not point a whole-GPU job at a cut GPU."""

from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.node.refusals import constrains_devices
from slurm_miso.slurm.conf_files import ConfFile
from slurm_miso.slurm.gres_syntax import file_list


def misdirection(conf: ConfFile, inventory: Inventory, indexes: list[int]) -> str:
    """Why whole-GPU jobs would be pointed at a managed GPU, or an empty string.

    Without cgroups, CUDA_VISIBLE_DEVICES holds positions in gres.conf, which CUDA takes for the node's own indexes.
    """
    last = [card.index for card in inventory][len(inventory) - len(indexes) :]
    if constrains_devices(conf) or indexes == last:
        return ""
    return (
        "without task/cgroup and ConstrainDevices=yes, Slurm would point other jobs at a managed GPU. "
        f"Turn those on, or manage the node's last GPUs instead: {last} under [gpus]."
    )


def pool_misdirection(files: GresFiles, node: str, inventory: Inventory) -> str:
    """Why a whole-GPU job could be pointed at a card that Slurm has given to a lease, or an empty string."""
    order = files.gpu_minors(node)  # if there is none, `dedicate` writes the right one
    if not inventory or constrains_devices(files.conf) or order == [it.minor for it in inventory][: len(order)]:
        return ""
    return (
        "gres.conf does not list its GPUs in the order of nvidia-smi, so Slurm could point a job at a borrowed GPU. "
        f"Turn on task/cgroup and ConstrainDevices=yes, or write File={file_list([it.device for it in inventory])}."
    )
