"""What the lines before the loop compute that every run must compute alike, apart from tensors and large containers.

Most plain values are not compared: one that follows the slice, the clock or the process differs rightly.
"""

from __future__ import annotations

import contextlib
import re
import sys
from pathlib import Path
from typing import Any, Iterator, Mapping

from slurm_miso.job._resume import hidden
from slurm_miso.job._resume.bulk import Bulk
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import DataLoader, Dataset, torch

_NUMBERS = (bool, int, float)
_LAYER_SETTINGS = ("p", "dropout", "eps", "momentum", "label_smoothing", "negative_slope")
_LONGEST_LIST = 1000  # the snapshot has a checksum of any longer one
_UNINITIALISED = re.compile(rb"empty(_like|_strided)?\(\s*[^)\s]|\bndarray\(|Tensor\((\d|[\w.]+,)")
_UNINITIALISED_BYTES = 32 << 20


def settings_of(objects: Mapping[str, Any]) -> dict[str, object]:
    """The hyperparameters of PyTorch's own classes, and the content of small data sets, each under its path."""
    return {f"{path}{name}": value for path, it in objects.items() for name, value in _settings(it)}


def _settings(owner: Any) -> Iterator[tuple[str, object]]:
    kind = type(owner)
    if issubclass(kind, torch.optim.Optimizer):
        for number, group in enumerate(vars(owner).get("param_groups", [])):
            yield from ((f".param_groups[{number}][{key!r}]", repr(it)) for key, it in group.items() if _is_numeric(it))
    elif kind.__module__ == "torch.optim.lr_scheduler":
        yield from ((f".{name}", repr(it)) for name, it in vars(owner).items() if _is_numeric(it))
    elif issubclass(kind, torch.nn.Module) and kind.__module__.startswith("torch.nn."):
        yield from ((f".{name}", repr(it)) for name, it in vars(owner).items() if name in _LAYER_SETTINGS)
    elif issubclass(kind, (Dataset, DataLoader)) and not issubclass(kind, torch.utils.data.Subset):
        for name, it in getattr(owner, "__dict__", {}).items():
            if type(it) in (list, tuple) and 0 < len(it) <= _LONGEST_LIST:
                yield f".{name}", Bulk(it, {id(it), id(owner)}).checksum


def _is_numeric(value: Any) -> bool:
    return type(value) in _NUMBERS or (type(value) in (list, tuple) and all(type(it) in _NUMBERS for it in value))


def perhaps_uninitialised(objects: Mapping[str, Any]) -> set[int]:
    """The `id`s of the smallest tensors and arrays, if the program makes any with `empty`.

    Such a one holds other leftovers in each run, which is no reason to stop. So it is saved, and not compared.
    """
    if not any(map(_UNINITIALISED.search, _sources())):
        return set()
    sizes = {id(it): it.nbytes for it in objects.values() if hidden.is_array(it) and it.flags.writeable}
    sizes.update({id(it): it.numel() * it.element_size() for it in objects.values() if type(it) is torch.Tensor})
    chosen, total = set(), 0
    for identity in sorted(sizes, key=sizes.__getitem__):
        total += sizes[identity]
        if total <= _UNINITIALISED_BYTES:
            chosen.add(identity)
    return chosen


def _sources() -> Iterator[bytes]:
    for name in filter(is_user_module, list(sys.modules)):
        with contextlib.suppress(OSError):
            yield Path(vars(sys.modules[name]).get("__file__") or "/proc/self/cmdline").read_bytes()
