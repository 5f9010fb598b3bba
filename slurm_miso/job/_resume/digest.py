"""Short descriptions of values, equal exactly when the values are, for comparing two runs."""

from __future__ import annotations

import math
import types
import zlib
from collections import deque
from typing import Any, Callable

from slurm_miso.job._resume import checksums, contents, figures, kinds
from slurm_miso.job._resume.bulk import without_its_folder
from slurm_miso.job._resume.pytorch import torch

_LONGEST = 60
_DEEPEST_IN_FORMAT_2 = 5
_NO_PART_OF_A_BATCH = (torch.nn.Module, torch.utils.data.Dataset, torch.utils.data.DataLoader, type, types.FunctionType)


def digest(value: Any) -> str:
    return _digest(value, _describe)


def of_batch(batch: Any) -> str:
    """A path may lead to a disk that each run fills anew, so only its file's name counts."""

    def describe(value: Any) -> str | None:
        if issubclass(type(value), _NO_PART_OF_A_BATCH) or kinds.full_name(type(value)).startswith("pathlib."):
            return type(value).__name__
        return _describe(without_its_folder(value))

    return _digest(batch, describe)


def of_batch_in_format_2(batch: Any) -> str:
    def describe(value: Any) -> str | None:
        return type(value).__name__ if kinds.is_constant(type(value)) and not _is_numpy(value) else _describe(value)

    return _digest(batch, describe, _DEEPEST_IN_FORMAT_2)


def _digest(root: Any, describe: Callable[[Any], str | None], deepest: float = math.inf) -> str:
    """Describes each object once, after its parts, and with no recursion, so that any depth and any cycle will do."""
    done: dict[int, str] = {}
    opened: dict[int, list[tuple[str, Any]]] = {}  # this also keeps each part alive, so that its `id` stays its own
    stack = [(root, 0, False)]
    while stack:
        value, depth, has_its_parts = stack.pop()
        if has_its_parts:
            parts = [(name, done.get(id(it), "...")) for name, it in opened[id(value)]]
            done[id(value)] = _short(_joined(value, parts))
        elif id(value) not in done and id(value) not in opened:
            text = describe(value)
            if text is None and depth < deepest:
                opened[id(value)] = _parts(value)
                stack.append((value, depth, True))
                stack += [(it, depth + 1, False) for _, it in opened[id(value)]]
            else:
                done[id(value)] = _short(type(value).__name__ if text is None else text)
    return done[id(root)]


def _short(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    return f"{text[:40]}... (checksum {zlib.crc32(text.encode(errors='replace')):08x})"


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tobytes")


def _describe(value: Any) -> str | None:
    """None for a value that has parts."""
    if type(value) is contents.TensorData:
        value = value.tensor
    elif type(value) is contents.ArrayData:
        value = value.array
    kind = type(value)
    if kind in kinds.PLAIN:
        return repr(value)
    if issubclass(kind, torch.Tensor):
        if torch.nn.parameter.is_lazy(value) or value.layout is not torch.strided or value.is_meta or value.is_nested:
            return kind.__name__
        if value.numel() == 1:
            return repr(value.item())
        return f"tensor{list(value.shape)} with checksum {checksums.of_tensor(value.detach().cpu()) or 0:08x}"
    if _is_numpy(value) and not value.dtype.hasobject:
        return repr(value.item()) if value.size == 1 else f"array with checksum {zlib.crc32(value.tobytes()):08x}"
    is_opaque = kinds.is_unwatched(value) or kinds.is_constant(kind) or figures.is_of_matplotlib(kind)
    return kind.__name__ if is_opaque else None


def _parts(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, (list, tuple, deque, set, frozenset)):
        return [("", it) for it in value]
    if issubclass(kind, type):
        return []
    items = dict.items(value) if issubclass(kind, dict) else contents.Attributes(value).read().items()
    return [(key if type(key) is str else "?", it) for key, it in items]


def _joined(value: Any, parts: list[tuple[str, str]]) -> str:
    kind = type(value)
    if issubclass(kind, (list, tuple, deque)):
        return f"[{', '.join(text for _, text in parts)}]"
    if issubclass(kind, (set, frozenset)):
        return f"{{{', '.join(sorted(text for _, text in parts))}}}"
    return f"{kind.__name__}({', '.join(sorted(f'{name}: {text}' for name, text in parts))})"
