"""Reads DefCpuPerGPU and DefMemPerGPU, which Slurm does not show to a submit plugin."""

import re
import time
from collections.abc import Iterable, Mapping

from slurm_miso.model.cluster import PerGpu
from slurm_miso.slurm.accounting import read_partitions
from slurm_miso.slurm.shell import Shell

_KEPT_S = 10


def defaults_of(settings: Mapping[str, str], partitions: Iterable[Mapping[str, str]]) -> dict[str, PerGpu]:
    """For each partition that has any. A partition's own value comes before the cluster's."""
    found = {}
    for partition in partitions:
        texts = settings.get("JobDefaults", ""), partition.get("JobDefaults", "")
        values = dict(re.findall(r"def(cpu|mem)pergpu=(\d+)", ",".join(texts).lower()))
        if values:
            found[partition["PartitionName"]] = PerGpu(int(values.get("cpu", 0)), int(values.get("mem", 0)))
    return found


class GpuDefaults:
    def __init__(self, shell: Shell) -> None:
        self._shell, self._stale_s = shell, float("-inf")
        self._defaults: dict[str, PerGpu] = {}

    def read(self, settings: Mapping[str, str]) -> Mapping[str, PerGpu]:
        if time.monotonic() > self._stale_s:
            self._defaults = defaults_of(settings, read_partitions(self._shell))
            self._stale_s = time.monotonic() + _KEPT_S
        return self._defaults
