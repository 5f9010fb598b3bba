"""Which of a node's GPUs have a `mig` GRES, as slurm.conf and gres.conf say."""

import re
from dataclasses import dataclass

from slurm_miso.model.cluster import mig_type_of
from slurm_miso.slurm.gres_conf import GresConf


@dataclass(frozen=True)
class TypedGpu:
    """A GPU that has a `mig` type of its own."""

    index: int
    device: str
    tokens: tuple[str, ...]
    is_pooled: bool = False  # whether it is also a `gpu`; if not, it is dedicated


@dataclass(frozen=True)
class MigGres:
    """A node's `mig` GRES."""

    gpus: tuple[TypedGpu, ...] = ()

    @property
    def dedicated(self) -> tuple[TypedGpu, ...]:
        return tuple(gpu for gpu in self.gpus if not gpu.is_pooled)

    @property
    def pooled(self) -> tuple[TypedGpu, ...]:
        return tuple(gpu for gpu in self.gpus if gpu.is_pooled)

    @property
    def counts(self) -> dict[str, int]:
        return {mig_type_of(gpu.index): len(gpu.tokens) for gpu in self.gpus}

    def __bool__(self) -> bool:
        return bool(self.gpus)


class GresFiles(GresConf):
    """Also reads the `mig` GRES that slurm-miso has written."""

    def layout(self, node: str) -> MigGres:
        tokens_of: dict[tuple[int, str], list[str]] = {}
        for line in self.lines_for(node, "mig"):
            device, _, token = line.pairs.get("multiplefiles", "").partition(",")
            mig_type = re.fullmatch(r"g(\d+)", line.pairs.get("type", ""))
            if token and mig_type:
                tokens_of.setdefault((int(mig_type[1]), device), []).append(token)
        whole = self.gpu_files(node)
        gpus = [
            TypedGpu(index, device, tuple(tokens), is_pooled=device in whole)
            for (index, device), tokens in sorted(tokens_of.items())
        ]
        return MigGres(tuple(gpus))

    def offers(self, node: str, device: str) -> bool:
        """Whether the device is one of the node's `gpu`. If no file is named, AutoDetect finds them all."""
        listed = self.gpu_files(node)
        return device in listed if listed else bool(self.gpus(node))
