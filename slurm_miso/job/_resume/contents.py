"""Reads and writes what is inside each kind of Python object, one level deep. `snapshot` follows the references."""

from __future__ import annotations

import collections
import contextlib
import copy
import ctypes
import operator
import sys
import types
from typing import Any, Callable

from slurm_miso.job._resume import checksums
from slurm_miso.job._resume.checksums import address_of
from slurm_miso.job._resume.kinds import PLAIN, cached
from slurm_miso.job._resume.pytorch import torch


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
    """Stands for content that is too large to keep a copy of, or that is hidden in C.

    `checksum` is the same in every run that has the same content. `fetch` gives the content as it is at that call.
    """

    def __init__(
        self, checksum: object, fetch: Callable[[], Any], *, only_in_this_process: object = None, size: int = 0
    ) -> None:
        self.checksum, self.fetch, self._local = checksum, fetch, only_in_this_process
        self.size = size  # in bytes, roughly
        self.copy: Callable[[], Any] | None = None

    def keep_a_copy(self) -> None:
        content = self.fetch()
        if type(content) is tuple and content and type(content[-1]) is TensorData:
            content = False, TensorData(content[-1].tensor.to("cpu", copy=True))
            self.copy = lambda: content
        else:
            content = copy.deepcopy(content)
            self.copy = lambda: copy.deepcopy(content)

    def matches(self, other: Any) -> bool:
        return isinstance(other, ContentSummary) and (self.checksum, self._local) == (other.checksum, other._local)


class Elements(ContentSummary):
    """A shallow copy of a list, a set or a deque."""

    def __init__(self, elements: list[Any]) -> None:
        self.elements = elements
        super().__init__(None, lambda: elements)
        self.copy = self.fetch

    def matches(self, other: Any) -> bool:
        old, new = self.elements, other.elements
        return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(is_same, old, new)))


class TensorData:
    """A watched tensor's own values, on their way into a checkpoint or out of one. They are copied in place."""

    def __init__(self, tensor: Any, on_copied: Callable[[Any, Any], None] | None = None) -> None:
        self.tensor, self._on_copied = tensor, on_copied

    def copy_to(self, target: Any) -> None:
        with torch.inference_mode(target.is_inference()):
            if target.shape != self.tensor.shape:
                target.data = self.tensor.to(target.device, copy=True)
            elif not _is_expanded(target):  # that follows the tensor that it is a view of
                target.data.copy_(self.tensor)
        if self._on_copied:
            self._on_copied(self.tensor, target)


def _is_expanded(tensor: Any) -> bool:
    if tensor.layout is not torch.strided:
        return False
    return any(stride == 0 and length > 1 for stride, length in zip(tensor.stride(), tensor.shape))


class ArrayData:
    """As `TensorData`, for a numpy array."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __reduce__(self) -> Any:
        """A pickle would refer to the watched array itself by its path."""
        return ArrayData, (self.array.copy(),)

    def copy_to(self, target: Any) -> None:
        was_writeable = target.flags.writeable
        target.flags.writeable = True
        if target.shape != self.array.shape:
            target.resize(self.array.shape, refcheck=False)
        sys.modules["numpy"].copyto(target, self.array)
        target.flags.writeable = was_writeable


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


class NamedGlobals(Globals):
    """Those that one function uses."""

    def __init__(self, owner: Any, names: frozenset[str]) -> None:
        super().__init__(owner)
        self.names = names

    def read(self) -> dict[Any, Any]:
        return {name: value for name, value in super().read().items() if name in self.names}


class Locals(Aspect):
    """The owner is the frame of a function that is running."""

    def read(self) -> dict[Any, Any]:
        return dict(self.owner.f_locals)

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        self.owner.f_locals.update(values)
        if sys.version_info < (3, 13):  # until then f_locals is a copy, which a debugger writes back in this way
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.owner), ctypes.c_int(0))


@cached
def slots_of(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


class Attributes(Aspect):
    """Goes round `__setattr__`, which may check or convert a value that was already checked and converted."""

    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._slots = slots_of(type(owner))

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
            if name in self._slots:
                with contextlib.suppress(AttributeError):
                    self._slots[name].__delete__(self.owner)
        for name, value in values.items():
            if name in self._slots:
                self._slots[name].__set__(self.owner, value)
            else:
                self._dict()[name] = value


class Count(Attributes):
    """Of a progress bar."""

    def read(self) -> dict[Any, Any]:
        return {"n": self.owner.n}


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
        if self.owner.__kwdefaults__:
            values["__kwdefaults__"] = self.owner.__kwdefaults__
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

    def reorder(self, keys: list[Any]) -> None:
        for key in keys:
            if key in self.owner:
                self._base().__setitem__(self.owner, key, self._base().pop(self.owner, key))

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
    def __init__(self, owner: Any) -> None:
        super().__init__(owner)
        self._first_place = self._place()

    def _place(self) -> tuple[int, object]:
        return address_of(self.owner), None if self.owner.is_nested else self.owner.shape

    def has_moved(self) -> bool:
        return self._place() != self._first_place

    def _fetch(self) -> tuple[bool, Any]:
        values = self.owner.detach()
        return (True, values) if self.has_moved() else (False, TensorData(values))

    def read(self) -> dict[Any, Any]:
        tensor = self.owner
        # An update through `.data` leaves the version as it was, so the values are read too.
        version = None if tensor.is_inference() else tensor._version
        data = ContentSummary(
            checksums.of_tensor(tensor),
            self._fetch,
            only_in_this_process=(version, self._place()),
            size=tensor.numel() * tensor.element_size(),
        )
        return {"data": data, "requires_grad": tensor.requires_grad, "grad": tensor.grad if tensor.is_leaf else None}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        tensor = self.owner
        if "data" in values:
            has_moved, data = values["data"]
            if has_moved:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data = data
            else:
                (data if type(data) is TensorData else TensorData(data)).copy_to(tensor)  # format 2 has the tensor
        if "requires_grad" in values:
            tensor.requires_grad_(values["requires_grad"])
        if "grad" in values:
            tensor.grad = values["grad"]

    def name(self, path: str, key: Any, position: int) -> str:
        return path if key == "data" else f"{path}.{key}"
