"""Tiresias's cluster and distribution files."""

from dataclasses import dataclass
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.tables.rows import read_rows

MAX_CLUSTER_GPUS = 100_000
_CPUS_PER_GPU, _GB_PER_GPU = 10, 64.0  # as in Tiresias's sample cluster
_DEFAULTS = {"num_switch": 1, "num_node_p_switch": 32, "num_gpu_p_node": 8, "num_cpu_p_node": 64, "mem_p_node": 256}


@dataclass(frozen=True)
class ClusterSpec:
    node_gpus: tuple[int, ...]
    nodes_per_switch: int
    cpus_per_node: int
    memory_gb_per_node: float

    @property
    def gpus(self) -> int:
        return sum(self.node_gpus)

    @property
    def gpus_per_node(self) -> int:
        return self.node_gpus[0]


def cluster_of(gpus: int, gpus_per_node: int = 4) -> ClusterSpec:
    """One switch. The last node is smaller if the GPUs do not divide evenly."""
    full, rest = divmod(gpus, gpus_per_node)
    nodes = (gpus_per_node,) * full + (rest,) * bool(rest)
    return ClusterSpec(nodes, len(nodes), _CPUS_PER_GPU * gpus_per_node, _GB_PER_GPU * gpus_per_node)


def read_cluster(path: Path) -> ClusterSpec:
    rows = list(read_rows(path, ["num_node_p_switch", "num_gpu_p_node"]))
    if len(rows) != 1:
        raise MisoError(f"{path} has {len(rows)} rows below its header, but a cluster file has one.")
    switches, nodes, gpus, cpus, memory_gb = (
        rows[0].whole(column, positive=True) if column in rows[0].cells else default
        for column, default in _DEFAULTS.items()
    )
    if switches * nodes * gpus > MAX_CLUSTER_GPUS:
        raise rows[0].problem(f"the cluster has more than {MAX_CLUSTER_GPUS:,} GPUs.")
    return ClusterSpec((gpus,) * (switches * nodes), nodes, cpus, memory_gb)


def read_distribution(path: Path) -> tuple[int, ...]:
    samples = sorted(max(1, int(row.number("duration"))) for row in read_rows(path, ["duration"]))
    if len(samples) < 2:
        raise MisoError(f"{path} needs at least two samples of a job's GPU-seconds.")
    return tuple(samples)
