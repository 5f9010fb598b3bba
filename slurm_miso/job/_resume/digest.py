"""Short descriptions of values, equal exactly when the values are, for comparing two runs."""

from __future__ import annotations

import zlib
from collections import deque
from typing import Any

import torch

from slurm_miso.job._resume.contents import PLAIN, TensorData
from slurm_miso.job._resume.snapshot import is_unwatched

_DEEPEST = 5
_LONGEST = 60


def digest(value: Any, depth: int = 0) -> str:
    text = _describe(value.tensor if type(value) is TensorData else value, depth)
    return (
        text if len(text) <= _LONGEST else f"{text[:40]}... (checksum {zlib.crc32(text.encode(errors='replace')):08x})"
    )


def _describe(value: Any, depth: int) -> str:
    kind = type(value)
    if kind in PLAIN:
        return repr(value)
    if issubclass(kind, torch.Tensor) and value.layout is torch.strided and not value.is_meta:
        if value.numel() == 1:
            return repr(value.item())
        raw = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
        return f"tensor{list(value.shape)} with checksum {zlib.crc32(raw):08x}"
    if kind.__module__ == "numpy" and hasattr(value, "tobytes") and not value.dtype.hasobject:
        return repr(value.item()) if value.size == 1 else f"array with checksum {zlib.crc32(value.tobytes()):08x}"
    if depth >= _DEEPEST or is_unwatched(value):
        return kind.__name__
    if issubclass(kind, (list, tuple, deque)):
        return f"[{', '.join(digest(it, depth + 1) for it in value)}]"
    if issubclass(kind, (set, frozenset)):
        return f"{{{', '.join(sorted(digest(it, depth + 1) for it in value))}}}"
    items = dict.items(value) if issubclass(kind, dict) else getattr(value, "__dict__", {}).items()
    named = (f"{key if type(key) is str else '?'}: {digest(it, depth + 1)}" for key, it in items)
    return f"{kind.__name__}({', '.join(sorted(named))})"
