"""Chooses the pool of a first installation from what Slurm's files say of the nodes' GPUs."""

import re
from collections.abc import Iterable, Mapping, Sequence

from slurm_miso import catalogue
from slurm_miso.errors import MisoError
from slurm_miso.install.gres.layout import GresFiles
from slurm_miso.model import hostlist
from slurm_miso.model.managed import ManagedGpus
from slurm_miso.slurm.gres_syntax import minor_in

_STATIC_SLICE = re.compile(r"(?<![a-z0-9])\dg\.\d+gb", re.IGNORECASE)  # a type of gres/gpu that the site cut for good
_AMPERE = re.compile(r"(?<![a-z])a(100|800|30)(?!\d)", re.IGNORECASE)  # pooled only on request


def pool_for(
    files: GresFiles, asked: Mapping[str, Sequence[int]], dedicated: Mapping[str, Sequence[int]]
) -> dict[str, list[int]]:
    """A list of nodes with no indexes stands for all of their GPUs. If nothing is asked for, every node's are."""
    if not asked and dedicated:
        return {}
    if not asked:
        return _grouped({node: _offered(files, node) for node in files.gres_of if _may_be_cut(files, node)})
    pool = {nodes: list(indexes) for nodes, indexes in asked.items() if indexes}
    try:
        taken = ManagedGpus(dedicated)
        whole = [node for nodes, indexes in asked.items() if not indexes for node in hostlist.expand(nodes)]
    except ValueError as error:
        raise MisoError(f"{error}.") from error
    for node in (node for node in whole if not _offered(files, node)):
        raise MisoError(f"--pool {node}: {files.gres.path} and slurm.conf list no GPU of that node.")
    return pool | _grouped({node: [it for it in _offered(files, node) if (node, it) not in taken] for node in whole})


def _may_be_cut(files: GresFiles, node: str) -> bool:
    kinds = files.gpus(node)
    return not any(catalogue.lacks_mig(it) or _AMPERE.search(it) or _STATIC_SLICE.search(it) for it in kinds)


def _offered(files: GresFiles, node: str) -> list[int]:
    """Minor numbers stand in for NVML's indexes. Where Slurm has all of a node's GPUs, they are the same set."""
    minors = sorted(minor for minor in map(minor_in, files.gpu_files(node)) if minor is not None)
    is_detected = not files.gpu_files(node) and files.autodetect(node) in ("nvml", "nvidia", "full")
    return list(range(sum(files.gpus(node).values()))) if is_detected else minors


def _grouped(indexes_of: Mapping[str, Iterable[int]]) -> dict[str, list[int]]:
    alike: dict[tuple[int, ...], list[str]] = {}
    for node, indexes in indexes_of.items():
        alike.setdefault(tuple(indexes), []).append(node)
    return {",".join(nodes): list(indexes) for indexes, nodes in alike.items() if indexes}
