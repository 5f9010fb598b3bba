"""Which GPUs slurm-miso manages."""

from collections.abc import Iterable, Iterator, Mapping

from slurm_miso.model import hostlist
from slurm_miso.model.geometry import GpuId


class ManagedGpus:
    """The GPUs that slurm-miso may cut into slices, in order of node and index. It touches no other GPU."""

    def __init__(self, listed: Mapping[str, Iterable[int]], *more: Mapping[str, Iterable[int]]) -> None:
        """Each table of the configuration, such as [gpus], maps hostlist expressions to NVML indexes."""
        rows = (row for table in (listed, *more) for row in table.items())
        ids = {(node, index) for nodes, indexes in rows for node in hostlist.expand(nodes) for index in indexes}
        self._ids = dict.fromkeys(sorted(ids))

    def __iter__(self) -> Iterator[GpuId]:
        return iter(self._ids)

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, gpu_id: object) -> bool:
        return gpu_id in self._ids

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for node, _ in self._ids))

    def indexes_on(self, node: str) -> list[int]:
        return [index for name, index in self._ids if name == node]
