"""Pickles that refer to the objects of a snapshot by their paths, and keep large values apart for `torch.save`."""

from __future__ import annotations

import importlib
import io
import pickle
import sys
import types
import warnings
from typing import Any, Callable, List, Mapping, Tuple

from slurm_miso.job._resume import contents, data_files, figures, kinds, obstacles
from slurm_miso.job._resume.checksums import address_of
from slurm_miso.job._resume.contents import ArrayData, TensorData
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch

Pickled = Tuple[bytes, List[Any]]
MISSING = object()
_LARGEST_PICKLED_ARRAY = 1 << 16
_OWN_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")


class Adopter:
    """Gives a pickle's tensors to the program. This one is for tensors that are already where they belong."""

    def adopt(self, tensor: Any) -> Any:
        return tensor

    def note_copy(self, stored: Any, target: Any) -> None:
        """The stored tensor's values are now in one of the program's."""


def is_passed_by_value(value: object) -> bool:
    """A path or a tuple may be equal in name only: the next run must get the value, and not its own object."""
    kind: type = type(value)
    return kind is tuple or kind is types.ModuleType or kinds.is_value(kind)


class Pickler:
    def __init__(
        self,
        known: Mapping[str, Any],
        bases: Mapping[str, Any] | None = None,
        name_of_record: Callable[[object], str | None] = lambda value: None,
    ) -> None:
        """`bases` are the tensors whose memory a later run has too, so that a view of one can stay a view."""
        self._paths = {id(it): path for path, it in known.items() if not is_passed_by_value(it)}
        self._storages = {(address_of(it), it.dtype): path for path, it in (bases or {}).items() if address_of(it)}
        self._name_of_record = name_of_record
        self._named: dict[str, Any] = {}

    def pickled(self, value: object, *, copies: bool = False) -> Pickled:
        """Without `copies`, the tensors are the program's own, and must be written before it goes on."""
        tensors: list[Any] = []
        numbers: dict[int, tuple[int, Any]] = {}

        def number_of(it: Any, tensor: Any, device: str | None = None) -> int:
            if id(it) not in numbers:
                numbers[id(it)] = len(tensors), it
                tensors.append(tensor.to(device or tensor.device, copy=True) if copies else tensor)
            return numbers[id(it)][0]

        def reference(it: Any) -> object:
            kind = type(it)
            if kind in kinds.PLAIN:  # a dict may be keyed by id(parameter)
                return ("id", self._paths[it]) if kind is int and it in self._paths else None
            if path := self._path_of(it):
                return "object", path
            if kind is types.ModuleType:
                return "module", it.__name__
            if kind is TensorData:
                return "data", number_of(it, it.tensor, "cpu")
            if issubclass(kind, torch.Tensor):
                return self._view_of_tensor(it) or ("tensor", number_of(it, it))
            if kind is ArrayData and _is_large_array(it.array):
                return "array data", (number_of(it, _as_tensor(it.array)), it.array.dtype, it.array.shape)
            if _is_array(kind) and (view := self._view_of_array(it)):
                return view
            if _is_array(kind) and _is_large_array(it) and it.flags.c_contiguous:
                return "array", (number_of(it, _as_tensor(it)), it.dtype, it.shape)
            if obstacles.is_handle(kind):
                raise TypeError("a process, a thread or a connection cannot be saved")
            return None

        stream = io.BytesIO()
        members = {"persistent_id": staticmethod(reference), "reducer_override": staticmethod(_reduced)}
        type("Pickler", (pickle.Pickler,), members)(stream, 4).dump(value)
        return stream.getvalue(), tensors

    def _path_of(self, value: object) -> str | None:
        path = self._paths.get(id(value))
        if not path and not is_passed_by_value(value):
            path = self._name_of_record(value)
        if path:
            self._named[path] = value
        return path

    def _view_of_tensor(self, tensor: Any) -> object:
        if vars(tensor).get("is_paged"):
            raise TypeError(obstacles.PAGED)
        base = self._storages.get((address_of(tensor), tensor.dtype)) if type(tensor) is torch.Tensor else None
        if not base:
            return None
        self._named.setdefault(base, tensor)
        return "view", (base, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def _view_of_array(self, array: Any) -> object:
        base = array.base
        if not (isinstance(base, type(array)) and base.flags.c_contiguous and array.size) or array.dtype.hasobject:
            return None
        path = self._path_of(base)
        offset = array.ctypes.data - base.ctypes.data
        return path and ("array view", (path, array.shape, array.dtype, offset, array.strides))

    def checked(self, value: object, *, copies: bool = False) -> Pickled:
        """Some objects fail only as they are read back, when it would be too late. Raises whatever they raise."""
        pickled = self.pickled(value, copies=copies)
        unpickled(pickled, lambda path: self._named.get(path, MISSING))
        return pickled

    def problem_with(self, value: object) -> Exception | None:
        try:
            self.checked(value)
        except Exception as error:  # an object's own __reduce__ or __setstate__ may raise anything
            return error
        return None


@kinds.cached
def _is_array(kind: type) -> bool:
    return kinds.full_name(kind) == "numpy.ndarray"


def _is_large_array(array: Any) -> bool:
    """In a pickle, it would be copied several times on its way to the file and back."""
    return IS_INSTALLED and bool(array.nbytes > _LARGEST_PICKLED_ARRAY and not array.dtype.hasobject)


def _as_tensor(array: Any) -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a read-only array gives a writable tensor
        return torch.from_numpy(array.ravel().view("u1"))


@kinds.cached
def _may_pickle_only_a_part(kind: type) -> bool:
    """gymnasium's EzPickle keeps only the constructor's arguments, and a user's class may leave out anything."""
    if kinds.classes_in_c(kind) or any(kinds.full_name(base) == "enum.Enum" for base in kind.__mro__):
        return False
    return any(
        (base.__name__ == "EzPickle" or is_user_module(base.__module__))
        and not vars(base).keys().isdisjoint(_OWN_PICKLING)
        for base in kind.__mro__
    )


def _reduced(value: object) -> Any:
    kind: type = type(value)
    if figures.is_figure(value):
        return figures.reduced(value)
    if not _may_pickle_only_a_part(kind):
        return data_files.reduced(value)
    return _empty, (kind,), contents.Attributes(value).read(), None, None, _set_attributes


def _empty(kind: type) -> object:
    return object.__new__(kind)


def _set_attributes(owner: object, values: dict[str, Any]) -> None:
    contents.Attributes(owner).write(values, [])


def unpickled(pickled: Pickled, find: Callable[[str], Any], adopter: Adopter | None = None) -> tuple[Any, list[str]]:
    """The value, with MISSING for each object that `find` does not know, and the paths of those objects."""
    content, tensors = pickled
    adopter = adopter or Adopter()
    adopted: dict[int, Any] = {}
    missing = []

    def array_in(tensor: Any, dtype: Any, shape: tuple[int, ...]) -> Any:
        return tensor.numpy().view(dtype).reshape(shape)

    def resolve(reference: tuple[str, Any]) -> object:
        kind, name = reference
        if kind == "data":
            return TensorData(tensors[name], adopter.note_copy)
        if kind == "array data":
            return ArrayData(array_in(tensors[name[0]], *name[1:]))
        if kind in ("tensor", "array"):
            number = name if kind == "tensor" else name[0]
            if number not in adopted:
                tensor = adopter.adopt(tensors[number])
                adopted[number] = tensor if kind == "tensor" else array_in(tensor, *name[1:])
            return adopted[number]
        if kind == "module":
            return importlib.import_module(name)
        path = name[0] if kind in ("view", "array view") else name
        found = find(path)
        if found is MISSING:
            missing.append(path)
            return MISSING
        if kind == "view":
            return found.detach().as_strided(*name[1:])
        if kind == "array view":
            shape, dtype, offset, strides = name[1:]
            return sys.modules["numpy"].ndarray(shape, dtype, found, offset, strides)
        return id(found) if kind == "id" else found

    unpickler = type("Unpickler", (pickle.Unpickler,), {"persistent_load": staticmethod(resolve)})
    return unpickler(io.BytesIO(content)).load(), missing
