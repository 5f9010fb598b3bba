"""Reads and writes what is inside each kind of Python object, one level deep. `snapshot` follows the references."""

from __future__ import annotations

import array
import collections
import contextlib
import copy
import ctypes
import gc
import inspect
import operator
import pickle
import random
import sys
import types
import zlib
from typing import Any, Callable, Iterator

import torch

from slurm_miso.job._resume.imports import is_user_module

PLAIN = (type(None), bool, int, float, complex, str, bytes, range)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_HEAP_TYPE = 1 << 9


def is_same(old: object, new: object) -> bool:
    if isinstance(old, ContentSummary):
        return old.matches(new)
    return old is new or (type(old) is type(new) and type(old) in PLAIN and old == new)


def is_equal(old: Any, new: Any) -> bool:
    """As `is_same`, but also true of a tensor or a flat container that was overwritten with equal values."""
    if is_same(old, new):
        return True
    if isinstance(old, ContentSummary):
        return old.checksum is not None and bool(old.checksum == new.checksum)
    return type(old) is type(new) and _is_flat_container(old) and _is_flat_container(new) and bool(old == new)


def _is_flat_container(value: Any) -> bool:
    if type(value) in (dict, collections.OrderedDict, collections.Counter):
        value = [*value, *value.values()]
    return type(value) in (list, tuple, set) and all(type(it) in PLAIN for it in value)


class ContentSummary:
    """Stands for content that is too large to keep a copy of, or that is hidden in C."""

    def __init__(self, checksum: object, fetch: Callable[[], object], *, only_in_this_process: object = None) -> None:
        self.checksum, self.fetch, self._local = checksum, fetch, only_in_this_process
        self.has_a_copy = False

    def keep_a_copy(self) -> None:
        """From here on, `fetch` gives the content as it is now."""
        content = copy.deepcopy(self.fetch())
        self.fetch, self.has_a_copy = lambda: copy.deepcopy(content), True

    def matches(self, other: Any) -> bool:
        return isinstance(other, ContentSummary) and (self.checksum, self._local) == (other.checksum, other._local)


class Elements(ContentSummary):
    """A shallow copy of a list, a set or a deque."""

    def __init__(self, elements: list[Any]) -> None:
        self.elements = elements
        super().__init__(None, lambda: elements)
        self.has_a_copy = True

    def matches(self, other: Any) -> bool:
        old, new = self.elements, other.elements
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_same, old, new)))


class TensorData:
    """A watched tensor's own values, on their way into a checkpoint."""

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor


class Aspect:
    """One aspect of an object, as named values."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        raise NotImplementedError

    def name(self, path: str, key: Any, position: int) -> str:
        return f"{path}.{key}"


class Globals(Aspect):
    """The owner is a module's dict."""

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in self.owner.items() if not name.startswith("__")}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for name in removed:
            self.owner.pop(name, None)
        self.owner.update(values)


class Locals(Aspect):
    """The owner is the frame of a function that is running."""

    def read(self) -> dict[Any, Any]:
        return dict(self.owner.f_locals)

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        self.owner.f_locals.update(values)
        if sys.version_info < (3, 13):  # until then f_locals is a copy, which a debugger writes back in this way
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.owner), ctypes.c_int(0))


class Attributes(Aspect):
    """Goes round `__setattr__`, which may check or convert a value that was already checked and converted."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._slots = {
            name: member
            for kind in type(owner).__mro__
            if "__slots__" in vars(kind)
            for name, member in vars(kind).items()
            if isinstance(member, types.MemberDescriptorType)
        }

    def _dict(self) -> dict[Any, Any]:
        return object.__getattribute__(self.owner, "__dict__") if type(self.owner).__dictoffset__ else {}

    def read(self) -> dict[Any, Any]:
        values = dict(self._dict())
        for name, member in self._slots.items():
            with contextlib.suppress(AttributeError):
                values[name] = member.__get__(self.owner)
        return values

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for name in removed:
            self._dict().pop(name, None)
        for name, value in values.items():
            if name in self._slots:
                self._slots[name].__set__(self.owner, value)
            else:
                self._dict()[name] = value


class ClassAttributes(Aspect):
    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in vars(self.owner).items() if not name.startswith(("__", "_abc_"))}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for name, value in values.items():
            setattr(self.owner, name, value)


class Closure(Aspect):
    """The owner is a function. Its mutable default arguments count too."""

    def _cells(self) -> dict[str, Any]:
        return dict(zip(self.owner.__code__.co_freevars, self.owner.__closure__ or ()))

    def read(self) -> dict[Any, Any]:
        values = {"__defaults__": self.owner.__defaults__}
        for name, cell in self._cells().items():
            with contextlib.suppress(ValueError):  # not assigned yet
                values[name] = cell.cell_contents
        return values

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for name, cell in self._cells().items():
            if name in values:
                cell.cell_contents = values[name]


class Items(Aspect):
    def _base(self) -> Any:
        return collections.OrderedDict if isinstance(self.owner, collections.OrderedDict) else dict

    def read(self) -> dict[Any, Any]:
        return dict(self._base().items(self.owner))

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        for key in removed:
            self._base().pop(self.owner, key, None)
        for key, value in values.items():
            self._base().__setitem__(self.owner, key, value)

    def name(self, path: str, key: Any, position: int) -> str:
        """An object, or its `id`, has another address in each run."""
        is_stable = type(key) is str or (type(key) is int and abs(key) < 1 << 32)
        return f"{path}[{key!r}]" if is_stable else f"{path}[#{position}]"


class Collection(Aspect):
    def read(self) -> dict[Any, Any]:
        return {"elements": Elements(list(self.owner))}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        if isinstance(self.owner, set):
            self.owner.clear()
            self.owner.update(values["elements"])
        else:
            base: Any = list if isinstance(self.owner, list) else collections.deque
            base.clear(self.owner)
            base.extend(self.owner, values["elements"])

    def name(self, path: str, key: Any, position: int) -> str:
        return path


class Tensor(Aspect):
    def __init__(self, owner: Any, most_elements: float) -> None:
        super().__init__(owner)
        self._most_elements, self._address = most_elements, address_of(owner)

    def read(self) -> dict[Any, Any]:
        tensor = self.owner
        # An update through `.data` leaves the version as it was, so the values are summed too.
        version = None if tensor.is_inference() else tensor._version
        has_moved = address_of(tensor) != self._address
        data = ContentSummary(
            _checksum(tensor) if self._address and tensor.numel() <= self._most_elements else None,
            lambda: (has_moved, TensorData(tensor.detach())),
            only_in_this_process=(version, address_of(tensor)),
        )
        return {"data": data, "requires_grad": tensor.requires_grad, "grad": tensor.grad if tensor.is_leaf else None}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        tensor = self.owner
        if "data" in values:
            has_moved, data = values["data"]
            data = data.tensor if type(data) is TensorData else data
            with torch.inference_mode(tensor.is_inference()):
                if has_moved or data.shape != tensor.shape:
                    tensor.data = data
                elif 0 not in tensor.stride():  # an expanded tensor follows the one that it is a view of
                    tensor.data.copy_(data)
        if "requires_grad" in values:
            tensor.requires_grad_(values["requires_grad"])
        if "grad" in values:
            tensor.grad = values["grad"]

    def name(self, path: str, key: Any, position: int) -> str:
        return path if key == "data" else f"{path}.{key}"


def address_of(tensor: Any) -> int:
    """Of its storage. 0 for a tensor with no plain memory, such as a sparse, lazy or sharded one."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    return int(tensor.untyped_storage().data_ptr()) if is_plain and not (tensor.is_meta or tensor.is_quantized) else 0


def _checksum(tensor: Any) -> int:
    values = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    bits = values.view(_INTEGERS[values.element_size()])
    return int(bits.sum(dtype=bits.dtype))


class Hidden(Aspect):
    """State that only the object's own methods can reach."""

    def __init__(self, owner: Any, get: Callable[[], Any], put: Callable[[Any], object], summary: Any = None) -> None:
        super().__init__(owner)
        self._get, self._put = get, put
        self._summary = summary or (lambda: zlib.crc32(pickle.dumps(get(), protocol=4)))

    def read(self) -> dict[Any, Any]:
        return {"state": ContentSummary(self._summary(), self._get)}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        self._put(values["state"])

    def name(self, path: str, key: Any, position: int) -> str:
        return path


class IteratorPosition(Aspect):
    """An iterator's. A change can be noticed, but cannot be made again."""

    def read(self) -> dict[Any, Any]:
        iterator = self.owner
        if inspect.isgenerator(iterator):
            is_suspended = inspect.getgeneratorstate(iterator) == inspect.GEN_SUSPENDED
            position: object = object() if is_suspended else None  # it may have moved since any earlier look
        elif hasattr(iterator, "_num_yielded"):
            position = iterator._num_yielded
        elif (remaining := operator.length_hint(iterator, -1)) >= 0:
            position = remaining
        else:
            position = object()
        return {"position": ContentSummary(None, lambda: UnsaveablePosition(iterator), only_in_this_process=position)}

    def name(self, path: str, key: Any, position: int) -> str:
        return path


class UnsaveablePosition:
    def __init__(self, iterator: object) -> None:
        self.iterator = iterator

    def __reduce__(self) -> Any:
        raise TypeError("the position of an iterator cannot be saved")


def is_opaque_iterator(value: object) -> bool:
    kind = type(value)
    is_in_c = kind.__module__ in ("builtins", "itertools")
    return hasattr(kind, "__next__") and (is_in_c or kind.__module__.startswith("torch.utils.data"))


def contents_of(value: Any, most_elements: float) -> Iterator[Aspect]:
    """Arrays and tensors of more than `most_elements` are not compared by value."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        if not torch.nn.parameter.is_lazy(value):
            yield Tensor(value, most_elements)
        else:
            yield IteratorPosition(value)  # its shape is not known yet, so there is nothing to load values into
    elif issubclass(kind, type):
        if is_user_module(value.__module__):
            yield ClassAttributes(value)
    elif kind is types.FunctionType:
        if is_user_module(value.__module__ or ""):
            yield Closure(value)
            yield Attributes(value)
    elif is_opaque_iterator(value):
        yield IteratorPosition(value)
    elif hidden := _hidden_state(value, most_elements):
        yield hidden
    else:
        if issubclass(kind, dict):
            yield Items(value)
        elif issubclass(kind, (list, set, collections.deque)):
            yield Collection(value)
        if kind.__dictoffset__ or (kind.__flags__ & _HEAP_TYPE and hasattr(kind, "__slots__")):
            yield Attributes(value)


def _hidden_state(value: Any, most_elements: float) -> Hidden | None:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Generator):
        return Hidden(value, value.get_state, value.set_state, lambda: zlib.crc32(bytes(value.get_state().tolist())))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Hidden(value, value.getstate, value.setstate)
    if kind in (bytearray, array.array):
        return Hidden(value, lambda: value[:], lambda saved: value.__setitem__(slice(None), saved))
    if numpy and issubclass(kind, numpy.ndarray):
        if not value.flags.writeable or value.size > most_elements or issubclass(kind, numpy.memmap):
            return None
        summary = None if value.dtype.hasobject else lambda: zlib.crc32(numpy.ravel(value, "K").view("u1"))
        return Hidden(value, value.copy, lambda saved: numpy.copyto(value, saved), summary)
    if kind.__module__.startswith("numpy.random") and hasattr(value, "bit_generator"):
        bits = value.bit_generator
        return Hidden(value, lambda: bits.state, lambda saved: setattr(bits, "state", saved))
    if kind.__module__.startswith("numpy.random") and hasattr(value, "get_state"):
        return Hidden(value, lambda: value.get_state(legacy=False), value.set_state)
    if kind.__module__.startswith("pandas") and hasattr(value, "_update_inplace") and value.size <= most_elements:
        return Hidden(value, value.copy, value._update_inplace, lambda: _table_checksum(value))
    return None


def _table_checksum(table: Any) -> object:
    """A pickle would also change when pandas rearranges its blocks or fills a cache."""
    try:
        rows = sys.modules["pandas"].util.hash_pandas_object(table)
    except TypeError:  # a cell holds a list
        rows = sys.modules["pandas"].util.hash_pandas_object(table.astype(str))
    return zlib.crc32(rows.to_numpy().tobytes()), tuple(map(str, getattr(table, "columns", ())))


def fixed_references(value: Any) -> list[Any]:
    """What an object refers to in a way that cannot change: a tuple's elements, a method's object, a user's class."""
    kind = type(value)
    if issubclass(kind, tuple):
        return list(value)
    if kind is types.MethodType or kind.__name__ == "partial":
        return gc.get_referents(value)
    classes = value.__bases__ if issubclass(kind, type) else (kind,)
    return [it for it in classes if is_user_module(it.__module__)]
