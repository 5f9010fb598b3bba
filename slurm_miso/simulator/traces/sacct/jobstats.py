"""Reads the summary that Princeton's jobstats stores in a job's AdminComment: `JS1:`, then gzipped JSON in base64."""

import base64
import re
import zlib
from typing import Annotated, NamedTuple

import msgspec

_SUMMARY = re.compile(r"JS1:([A-Za-z0-9+/]{16,}={0,2})")  # `JS1:Short` and `JS1:None` hold no figures
_MAX_BYTES = 1 << 20


class MeasuredUse(NamedTuple):
    memory_mib: float | None = None  # the peak
    mean_use: float | None = None  # from 0 to 1; jobstats has none for a MIG slice


class _NodeStats(msgspec.Struct):
    """Each field is keyed by the GPU's index."""

    gpu_used_memory: dict[str, Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None] = {}
    gpu_utilization: dict[str, Annotated[float, msgspec.Meta(ge=0, le=100)] | None] = {}


class _JobStats(msgspec.Struct):
    nodes: dict[str, _NodeStats]


def use_in(comment: str) -> MeasuredUse | None:
    """None if the comment has no summary. A summary that is damaged, or has no GPU figures, gives an empty result."""
    if not (found := _SUMMARY.search(comment)):
        return None
    try:
        text = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(base64.b64decode(found[1]), _MAX_BYTES)
        nodes = msgspec.json.decode(text, type=_JobStats).nodes.values()
    except (ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        return MeasuredUse()
    memory = [it / 2**20 for node in nodes for it in node.gpu_used_memory.values() if it]
    use = [it / 100 for node in nodes for it in node.gpu_utilization.values() if it is not None]
    return MeasuredUse(max(memory, default=None), max(use, default=None))
