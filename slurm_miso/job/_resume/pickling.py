"""Pickles that refer to the objects of a snapshot by their paths, and keep tensors apart for `torch.save`."""

from __future__ import annotations

import importlib
import io
import pickle
import types
from typing import Any, List, Mapping, Tuple

import torch

from slurm_miso.job._resume.contents import TensorData, address_of

Pickled = Tuple[bytes, List[Any]]
MISSING = object()
_VALUE_PACKAGES = ("pathlib", "re", "enum")


def is_value(value: object) -> bool:
    return type(value).__module__.partition(".")[0] in _VALUE_PACKAGES or type(value) is types.ModuleType


class Pickler:
    def __init__(self, known: Mapping[str, Any]) -> None:
        self._known = known
        # A path or a tuple may be equal in name only: the next run must get the value, and not its own object.
        self._paths = {id(it): path for path, it in known.items() if not is_value(it) and type(it) is not tuple}
        tensors = ((path, it) for path, it in known.items() if issubclass(type(it), torch.Tensor))
        self._storages = {(address_of(it), it.dtype): path for path, it in tensors if address_of(it)}

    def pickled(self, value: object) -> Pickled:
        tensors: dict[int, tuple[int, Any]] = {}

        def reference(it: Any) -> object:
            if id(it) in self._paths:
                return "object", self._paths[id(it)]
            kind = type(it)
            if kind is int and it in self._paths:  # a dict may be keyed by id(parameter)
                return "id", self._paths[it]
            if kind is types.ModuleType:
                return "module", it.__name__
            if kind is TensorData:
                it = it.tensor
            elif not issubclass(kind, torch.Tensor):
                return None
            elif kind is torch.Tensor and (base := self._storages.get((address_of(it), it.dtype))):
                return "view", (base, tuple(it.shape), it.stride(), it.storage_offset())
            return "tensor", tensors.setdefault(id(it), (len(tensors), it))[0]

        stream = io.BytesIO()
        type("Pickler", (pickle.Pickler,), {"persistent_id": staticmethod(reference)})(stream, 4).dump(value)
        return stream.getvalue(), [it for _, it in tensors.values()]

    def can_pickle(self, value: object) -> bool:
        """Some objects fail only as they are read back, when it would be too late."""
        try:
            unpickled(self.pickled(value), self._known)
        except Exception:  # an object's own __reduce__ or __setstate__ may raise anything
            return False
        return True


def unpickled(pickled: Pickled, known: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """The value, with MISSING for each object that is not known, and the paths of those objects."""
    content, tensors = pickled
    missing = []

    def resolve(reference: tuple[str, Any]) -> object:
        kind, name = reference
        if kind == "tensor":
            return tensors[name]
        if kind == "module":
            return importlib.import_module(name)
        path = name[0] if kind == "view" else name
        if path not in known:
            missing.append(path)
            return MISSING
        if kind == "view":
            return known[path].detach().as_strided(*name[1:])
        return id(known[path]) if kind == "id" else known[path]

    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(resolve)})
    return unpickler(io.BytesIO(content)).load(), missing
