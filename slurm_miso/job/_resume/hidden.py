"""State that an object keeps in C, and that its own methods or its buffer let us read. Some can also be written."""

from __future__ import annotations

import array
import contextlib
import ctypes
import functools
import inspect
import io
import mmap
import operator
import pickle
import random
import re
import sys
import types
import weakref
import zlib
from typing import Any, Callable

from slurm_miso.job._resume import checksums, figures, kinds
from slurm_miso.job._resume.contents import ArrayData, Aspect, ContentSummary
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import torch

_CTYPES = (ctypes.Array, ctypes.Structure, ctypes.Union, ctypes._SimpleCData)
_ADDRESS_CODES = "zZPO"
ITERATOR = "is an iterator, whose position cannot be saved (draw the batches from the loader that epochs() yields)"
_READER = "is a file whose position cannot be saved (read it with readline(), or read all of it before the loop)"
_LAZY = "got its shape inside the loop (run the model on one batch before the loop)"
_CACHE = "caches random results, which cannot be saved (keep them in a dict)"
_DRAWING = re.compile("rand|rng|shuffle|sample|choice|normal_|uniform|generator", re.IGNORECASE)
_IN_C = "has changed in C, where a saved state cannot be put back (name an object whose state_dict covers it)"


class Hidden(Aspect):
    def __init__(
        self,
        owner: Any,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        summary: Callable[[], object] | None = None,
        *,
        size: int = 0,
        is_repeatable: bool = True,
    ) -> None:
        """`is_repeatable` says that the summary of equal content is the same in every run."""
        super().__init__(owner)
        self._get, self._put, self._size, self._is_repeatable = get, put, size, is_repeatable
        self._summary = summary or (lambda: zlib.crc32(pickle.dumps(get(), protocol=4)))

    def read(self) -> dict[Any, Any]:
        summary = self._summary()
        checksum = summary if self._is_repeatable else None
        return {"state": ContentSummary(checksum, self._get, only_in_this_process=summary, size=self._size)}

    def write(self, values: dict[Any, Any], removed: list[Any]) -> None:
        self._put(values["state"])

    def name(self, path: str, key: Any, position: int) -> str:
        return path


class Unsaveable:
    """Stands for a state that has changed, and that cannot be made again."""

    def __init__(self, owner: object, problem: str) -> None:
        self.owner, self.problem = owner, problem

    def __reduce__(self) -> Any:
        raise TypeError(self.problem)

    def __deepcopy__(self, memo: object) -> Unsaveable:
        return self


def _only_noticed(value: Any, summary: Callable[[], object], problem: str) -> Hidden:
    return Hidden(value, lambda: Unsaveable(value, problem), lambda saved: None, summary, is_repeatable=False)


def state_of(value: Any) -> Hidden | None:
    """None if the object has no such state, or none that we can read."""
    if is_a_generator_of_numbers(value):
        return _of_generator(value)
    if issubclass(type(value), torch.Tensor):  # a lazy one, which has no shape yet to load values into
        return _only_noticed(value, lambda: torch.nn.parameter.is_lazy(value), _LAZY)
    for reader in (_of_array, _of_table, _of_image, _of_plot, _of_file, _of_iterator, _of_cache):
        if state := reader(value):
            return state
    if not kinds.has_unknown_state_in_c(type(value)):
        return None
    if type(value).__module__.lstrip("_").startswith(("hashlib", "blake2", "sha", "md5", "xxhash")):
        return _only_noticed(value, value.digest, _IN_C)
    return _of_buffer(value) or _of_pickled_state(value)


def is_a_generator_of_numbers(value: Any) -> bool:
    kind = type(value)
    if str(kind.__module__).startswith("numpy.random"):
        return any(hasattr(kind, name) for name in ("bit_generator", "get_state", "random_raw"))
    return issubclass(kind, (torch.Generator, random.Random)) and not issubclass(kind, random.SystemRandom)


def _of_generator(value: Any) -> Hidden:
    if isinstance(value, torch.Generator):
        return Hidden(value, value.get_state, value.set_state, lambda: checksums.of_tensor(value.get_state()))
    if isinstance(value, random.Random):
        return Hidden(value, value.getstate, value.setstate, lambda: hash(value.getstate()[1]))
    if hasattr(value, "get_state"):
        return Hidden(value, lambda: value.get_state(legacy=False), value.set_state)
    bits = getattr(value, "bit_generator", value)
    return Hidden(value, lambda: bits.state, lambda saved: setattr(bits, "state", saved))


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(type(value), numpy.ndarray))


def _of_array(value: Any) -> Hidden | None:
    if type(value) in (bytearray, array.array):
        return Hidden(
            value,
            lambda: value[:],
            lambda saved: value.__setitem__(slice(None), saved),
            lambda: zlib.crc32(value),
            size=len(value),
        )
    if not is_array(value):
        return None
    if not value.flags.writeable and value.base is not None:  # only its base can change, and that is watched
        return Hidden(value, lambda: None, lambda saved: None, is_repeatable=False)
    plain = sys.modules["numpy"].asarray

    def put(saved: Any) -> None:
        (saved if type(saved) is ArrayData else ArrayData(saved)).copy_to(plain(value))

    if value.dtype.hasobject:
        kept = value.copy()  # keeps the elements alive, so that no new one gets the address of an old one
        return Hidden(value, lambda: plain(value).copy(), put, lambda: _addresses(value, kept), is_repeatable=False)
    return Hidden(value, lambda: ArrayData(plain(value)), put, lambda: checksums.of_array(value), size=value.nbytes)


def _addresses(value: Any, kept: Any) -> object:
    if value.dtype.kind != "O":  # records with an object among their fields, or strings of any length
        return zlib.crc32(pickle.dumps(value.tolist(), protocol=4))
    return zlib.crc32(value.tobytes()), kept.shape == value.shape


def _of_table(value: Any) -> Hidden | None:
    if not (str(type(value).__module__).startswith("pandas") and hasattr(type(value), "_update_inplace")):
        return None
    # Only its numbers are compared between runs: its text may hold paths into a folder that each run makes anew.
    columns = value.dtypes if value.ndim == 2 else [value.dtype]
    has_only_numbers = all(getattr(it, "kind", "O") in "biufc" for it in columns)
    return Hidden(
        value,
        lambda: value.copy(deep=False),
        value._update_inplace,
        lambda: checksums.of_table(value),
        size=value.size * 8,
        is_repeatable=has_only_numbers,
    )


def _of_image(value: Any) -> Hidden | None:
    module = sys.modules.get("PIL.Image")
    if not (module and issubclass(type(value), module.Image)):
        return None

    def pixels() -> int | None:
        """An image is read from its file when it is first used."""
        is_loaded = vars(value).get("_im", vars(value).get("im")) is not None
        with contextlib.suppress(ValueError):  # closed
            return zlib.crc32(value.tobytes()) if is_loaded else None
        return None

    return Hidden(value, value.copy, value.paste, pixels, size=value.width * value.height * 4, is_repeatable=False)


def _of_plot(value: Any) -> Hidden | None:
    kind: type = type(value)
    if not figures.is_of_matplotlib(kind):
        return None
    return _only_noticed(value, lambda: figures.fingerprint(value), figures.DRAWN_ON)


def _is_a_file(value: object) -> bool:
    return issubclass(type(value), io.IOBase) and not isinstance(value, (io.StringIO, io.BytesIO))


def is_open_reader(value: object) -> bool:
    return _is_a_file(value) and not kinds.is_unwatched(value)


def _of_file(value: Any) -> Hidden | None:
    if not _is_a_file(value):
        return None

    def position() -> Any:
        if value.closed:
            return None
        try:
            return value.tell()
        except OSError:  # a pipe, or a text file that a `for` statement has begun to read
            return "the terminal's" if value is sys.stdin else Unsaveable(value, _READER)

    def put(saved: int | None) -> None:
        value.close() if saved is None else value.seek(saved)

    return Hidden(value, position, put, position, is_repeatable=False)


def is_opaque_iterator(value: object) -> bool:
    kind: type = type(value)
    if not hasattr(kind, "__next__") or issubclass(kind, (io.IOBase, *weakref.ProxyTypes)):
        return False
    is_in_c = type(kind.__next__) is not types.FunctionType  # type: ignore[attr-defined]
    return is_in_c or kinds.is_listed(kind, ("torch.utils.data", "pandas", "pyarrow"))


def _of_iterator(value: Any) -> Hidden | None:
    if not is_opaque_iterator(value):
        return None

    def position() -> object:
        if type(value) is types.GeneratorType:
            state = inspect.getgeneratorstate(value)
            return object() if state == inspect.GEN_SUSPENDED else state == inspect.GEN_CLOSED
        for counter in ("_num_yielded", "line_num"):
            if hasattr(value, counter):
                return getattr(value, counter)
        remaining = operator.length_hint(value, -1)
        return remaining if remaining >= 0 else object()  # it may have moved since any earlier look

    return _only_noticed(value, position, ITERATOR)


def _of_cache(value: Any) -> Hidden | None:
    """A resumed run fills a cache again, which gives the same results unless they are drawn at random."""
    if type(value) is not functools._lru_cache_wrapper or not is_user_module(value.__module__ or ""):
        return None
    names = getattr(getattr(value.__wrapped__, "__code__", None), "co_names", ())
    if not any(_DRAWING.search(name) for name in names):
        return None
    return _only_noticed(value, lambda: value.cache_info().misses, _CACHE)


def _of_buffer(value: Any) -> Hidden | None:
    if isinstance(value, mmap.mmap):
        return _of_mapping(value)
    if isinstance(value, memoryview):  # what it is a view of is watched
        return Hidden(value, lambda: None, lambda saved: None, is_repeatable=False)
    if isinstance(value, _CTYPES) and not _holds_an_address(type(value)):
        memory: Any = (ctypes.c_char * ctypes.sizeof(value)).from_address(ctypes.addressof(value))
    elif type(value).__module__ == "_cffi_backend" and _is_plain_cffi(value):
        memory = sys.modules["_cffi_backend"].buffer(value)
    else:
        return None  # the buffer of any other class may show only a part of its state
    view = memoryview(memory).cast("B")
    return Hidden(
        value,
        view.tobytes,
        lambda saved: view.__setitem__(slice(None), saved),
        lambda: zlib.crc32(view),
        size=len(view),
    )


def _holds_an_address(kind: Any) -> bool:
    if issubclass(kind, ctypes.Array):
        return _holds_an_address(kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        return any(_holds_an_address(field[1]) for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
    return not issubclass(kind, ctypes._SimpleCData) or kind._type_ in _ADDRESS_CODES


def _is_plain_cffi(value: Any) -> bool:
    """An array or a structure of numbers, which `ffi.new` has made."""

    def has_only_numbers(kind: Any) -> bool:
        if kind.kind == "array":
            return has_only_numbers(kind.item)
        if kind.kind in ("struct", "union"):
            return bool(kind.fields) and all(has_only_numbers(field.type) for _, field in kind.fields)
        return kind.kind in ("primitive", "enum")

    if "CDataOwn" not in type(value).__name__:
        return False
    kind = sys.modules["_cffi_backend"].typeof(value)
    return has_only_numbers(kind.item if kind.kind == "pointer" else kind)


def _of_mapping(value: mmap.mmap) -> Hidden:
    def is_read_only() -> bool:
        with memoryview(value) as view:
            return view.readonly

    def get() -> tuple[int, bytes | None] | None:
        return None if value.closed else (value.tell(), None if is_read_only() else value[:])

    def summary() -> object:
        return None if value.closed else (value.tell(), None if is_read_only() else zlib.crc32(value))

    def put(saved: tuple[int, bytes | None] | None) -> None:
        if saved:
            value.seek(saved[0])
            if saved[1] is not None:
                value[:] = saved[1]

    return Hidden(value, get, put, summary, size=0 if value.closed else len(value), is_repeatable=False)


def _of_pickled_state(value: Any) -> Hidden | None:
    """Only the class in C knows all of its fields. A subclass in Python may pickle no more than its arguments."""
    kind = type(value)
    methods = [getattr(kind, name, None) for name in ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")]
    if methods[-1] is None or any(type(method) is types.FunctionType for method in methods):
        return None

    def recipe() -> tuple[Any, ...]:
        return tuple(value.__reduce_ex__(4)[1:3])

    try:
        first = recipe()
        first_arguments = pickle.dumps(first[0], protocol=4)
        pickle.dumps(first, protocol=4)
    except Exception:  # a class's own pickling may raise anything
        return None
    if len(first) < 2 or first[1] is None:
        return None
    # For these two, __setstate__ is a constructor, which does nothing to an object that exists.
    is_settable = not str(type(kind).__name__).startswith(("pybind11", "nb_type"))

    def get() -> Any:
        arguments, state = recipe()
        is_same_object = is_settable and pickle.dumps(arguments, protocol=4) == first_arguments
        return state if is_same_object else Unsaveable(value, _IN_C)

    return Hidden(
        value, get, value.__setstate__, lambda: zlib.crc32(pickle.dumps(recipe(), protocol=4)), is_repeatable=False
    )
