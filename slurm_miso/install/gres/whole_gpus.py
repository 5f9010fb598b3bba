"""Works out what must change in a node's `gpu` GRES when some of its GPUs get a `mig` type."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from slurm_miso.errors import MisoError
from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.gres.layout import GresFiles, MigGres
from slurm_miso.slurm.gres_syntax import files_of


@dataclass(frozen=True)
class GpuChange:
    """Each device file comes with the type that slurm.conf gives it."""

    leaving: Mapping[str, str] = field(default_factory=dict)
    to_name: Mapping[str, str] = field(default_factory=dict)  # the GPUs that stay, if only AutoDetect knows them


def change_for(files: GresFiles, node: str, layout: MigGres, inventory: Inventory) -> GpuChange:
    """Raises MisoError if the files do not say which of the node's GPUs are which."""
    dedicated = [gpu.device for gpu in layout.dedicated]
    _require_unshared(files, node, dedicated)
    for gpu in layout.pooled:
        if not files.offers(node, gpu.device):
            raise MisoError(
                f"GPU {gpu.index} is under [pool], but Slurm does not offer {gpu.device} as gres/gpu. "
                "Add it to gres.conf and the node's Gres=, or list it under [gpus]."
            )
    counts, listed = files.gpus(node), files.gpu_files(node)
    if not layout or not counts:
        return GpuChange()
    if listed:
        types = {file: _type_among(counts, line.pairs.get("type", ""), str(line)) for file, line in listed.items()}
        return GpuChange(leaving={file: types[file] for file in dedicated if file in types})
    types = _detected_types(files, node, inventory)
    return GpuChange(
        leaving={file: types[file] for file in dedicated},
        to_name={file: kind for file, kind in types.items() if file not in dedicated},
    )


def _require_unshared(files: GresFiles, node: str, devices: list[str]) -> None:
    for line in files.lines_for(node):
        named = line.pairs.get("multiplefiles", "")
        if not named and line.pairs.get("name") in ("mps", "shard"):
            named = line.pairs.get("file", "")
        if named and set(devices) & set(files_of(named)):
            raise MisoError(f"{line} also uses a managed GPU. Take that GPU out of the line.")


def _detected_types(files: GresFiles, node: str, inventory: Inventory) -> dict[str, str]:
    counts = files.gpus(node)
    if files.autodetect(node) == "off":
        raise MisoError(f"{files.gres.path} names no file for its GPUs. Give all machines one gres.conf that does.")
    if sum(counts.values()) != len(inventory) or not all(card.device for card in inventory):
        raise MisoError(
            f"slurm.conf gives it {sum(counts.values())} GPUs and it has reported {len(inventory)}, "
            "so it is not clear which ones AutoDetect finds. Name them with File= in gres.conf."
        )
    return {card.device: _type_among(counts, card.name, f"GPU {card.index}") for card in inventory}


def _type_among(counts: Mapping[str, int], name: str, source: str) -> str:
    """As in Slurm, a type matches any name that contains it."""
    matching = [kind for kind in counts if kind.lower() in name.lower().replace(" ", "_")]
    if not matching and len(counts) > 1:
        raise MisoError(f"the type of {source} is none of those in the node's Gres=.")
    return max(matching or counts, key=len)
