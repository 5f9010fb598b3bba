"""The traffic between a job's workers and its parameter servers, in MB for each iteration."""

from collections import Counter
from functools import lru_cache

from slurm_miso.simulator.published.loop import Placement
from slurm_miso.simulator.traces.records import TraceRecord

# Each model's large tensors in MB, from Tiresias (Apache License 2.0; see data/tiresias).
_VGG = [392, 64, 15.6]
_RESNET = [8, 2, 9, 4, 4, 9, 4, 4, 9, 4, 7.8]
TENSORS: dict[str, list[float]] = {
    "vgg19": [1.1, *[2.3] * 3, 4.5, *[9] * 7, *_VGG],
    "vgg16": [1.1, *[2.3] * 2, 4.5, *[9] * 5, *_VGG],
    "vgg11": [1.1, 2.3, 4.5, *[9] * 3, *_VGG],
    "resnet152": [2, *[2.3] * 36, *_RESNET],
    "resnet101": [2, *[2.3] * 23, *_RESNET],
    "resnet50": [2, *[2.3] * 6, *_RESNET],
    "alexnet": [1.2, 2.5, 5.1, 3.4, 144, 64, 15.6],
    "inception3": [
        *[3.8, 2.1, 1.3, 1.6, 1.9, 1.7, 1.7, 2.2, 5.9, 1.7, 1.7],
        *[2.5, 3, 1.7, 1.7, 3.5, 5.9, 1.7, 1.7, 1.5, 7.8],
    ],
    "inception4": [
        *[1.3, 5.1, 1.5, 2],
        *[1.5, 1.1, 1.5, 1.1, 1.3, 1.5] * 7,
        *[1.3, 1.8, 2.2, 3.5],
        *[1.5, 1.5, 2.3, 1.1, 1.1, 2.3, 2, 2.6, 1.5, 1.5] * 3,
        5.9,
    ],
}


def network_loads(record: TraceRecord, placement: Placement) -> dict[int, float]:
    """Each node's traffic in one direction: its workers' with remote servers, plus its servers' with remote workers."""
    workers, servers = placement.workers, placement.servers
    if not servers or len({*workers, *servers}) == 1:
        return {}
    model_mb, shards = _shards(record.workload, record.model_scale, len(servers))
    local, held_mb = Counter(workers), dict.fromkeys((*workers, *servers), 0.0)
    for node, shard in zip(servers, shards, strict=True):
        held_mb[node] += shard
    return {
        node: round(local[node] * model_mb + mb * (len(workers) - 2 * local[node]), 1) for node, mb in held_mb.items()
    }


@lru_cache(maxsize=1024)
def _shards(model: str, scale: int, servers: int) -> tuple[float, tuple[float, ...]]:
    tensors = TENSORS.get(model, TENSORS["inception3"]) * scale
    return round(sum(tensors), 1), tuple(round(sum(tensors[server::servers]), 1) for server in range(servers))
