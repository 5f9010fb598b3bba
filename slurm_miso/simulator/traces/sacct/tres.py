"""Parses a job's GPUs, CPUs and RAM, and its use of the GPUs, from a list of Slurm's trackable resources (TRES)."""

import re
from functools import lru_cache
from typing import NamedTuple

from slurm_miso.simulator.traces.records import Slice

# `gres/gpu:TYPE=2`, or the older `gpu:TYPE:2(S:0)`. The count is a field of its own, never digits of the type.
_GPU = re.compile(r"(?:gres[/:])?gpu(?::([^:=(]+))?[:=](\d{1,6})(?:\(.*)?")
_OUR_SLICE = re.compile(r"gres/mig=([1-8])")
_NODES = re.compile(r"(?:^|,)node=(\d{1,6})(?:,|$)")
_CPUS = re.compile(r"(?:^|,)\s*cpu=(\d{1,9})\s*(?:,|$)", re.IGNORECASE)
_RAM = re.compile(r"(?:^|,)\s*mem=(\d{1,12}(?:\.\d+)?)([KMGT]?)\s*(?:,|$)", re.IGNORECASE)
_PROFILE = re.compile(r"(?<![a-z0-9])([1-8])g[._](\d+)gb")
_FOUR_SLICES = re.compile(r"a30(?!\d)|rtx.?pro|^(1g.6gb|2g.12gb|4g.24gb)")
_MEMORY = re.compile(r"gres/gpumem=(\d+(?:\.\d+)?)([KMGT]?)")
_UTILISATION = re.compile(r"gres/gpuutil=(\d+(?:\.\d+)?)")
_MIB = {"": 2**-20, "K": 2**-10, "M": 1, "G": 2**10, "T": 2**20}


class Allocation(NamedTuple):
    gpus: int = 0
    gpu_type: str = ""
    slice: Slice | None = None
    share: float = 0.0  # in whole GPUs
    nodes: int = 0
    cpus: int = 0
    ram_mib: int = 0

    @property
    def is_our_slice(self) -> bool:
        return bool(self.slice) and not self.gpu_type


@lru_cache(maxsize=1 << 14)
def allocation_in(tres: str) -> Allocation:
    cpus, ram = _CPUS.search(tres), _RAM.search(tres)
    return _gpus_in(tres)._replace(
        cpus=int(cpus[1]) if cpus else 0,
        ram_mib=round(float(ram[1]) * _MIB[ram[2].upper() or "M"]) if ram else 0,
    )


def _gpus_in(tres: str) -> Allocation:
    untyped, typed = None, dict[str, int]()
    for entry in map(str.strip, tres.lower().split(",")):
        if found := _GPU.fullmatch(entry):
            if found[1]:
                typed[found[1]] = typed.get(found[1], 0) + int(found[2])
            else:
                untyped = int(found[2])
        elif found := _OUR_SLICE.fullmatch(entry):
            share = min(1.0, int(found[1]) / 7)
            return Allocation(1, "", Slice(share), share)
    gpus = sum(typed.values()) if untyped is None else untyped  # the untyped count is the total of the typed ones
    slices = {name: it for name in typed if (it := _slice_named(name))}
    share = max(0.0, gpus - sum(typed[name] * (1 - it.share) for name, it in slices.items()))
    nodes = int(found[1]) if (found := _NODES.search(tres)) else 0
    return Allocation(gpus, next(iter(typed), ""), max(slices.values(), default=None), share, nodes)


def _slice_named(gpu_type: str) -> Slice | None:
    found = _PROFILE.search(gpu_type)
    if not found:
        return None
    return Slice(min(1.0, int(found[1]) / (4 if _FOUR_SLICES.search(gpu_type) else 7)), int(found[2]))


def usage_in(tres: str) -> tuple[float, float]:
    """The most MiB of GPU memory, and the highest utilisation from 0 to 1, that the text holds."""
    memory_mib = max((float(size) * _MIB[unit] for size, unit in _MEMORY.findall(tres)), default=0.0)
    return memory_mib, max(map(float, _UTILISATION.findall(tres)), default=0.0) / 100
