"""Sorts classes by whether their objects can hold a training's state, and by whether we can see that state."""

from __future__ import annotations

import io
import struct
import types
from functools import lru_cache
from typing import Callable, TypeVar

from slurm_miso.job._resume.pytorch import torch

T = TypeVar("T")
PLAIN = frozenset((type(None), bool, int, float, complex, str, bytes, range))

# The objects of these packages report on a training, and hold nothing that its result depends on.
REPORTING_PACKAGES = frozenset(
    {"aim", "clearml", "comet_ml", "mlflow", "neptune", "tensorboard", "tensorboardX", "wandb"}
)
# Each run makes its own. A name is a package, a module or a class.
_UNWATCHED = (
    *REPORTING_PACKAGES,
    *("tqdm", "rich", "logging", "loguru", "psutil", "pynvml", "requests", "urllib3", "httpx", "fsspec"),
    *("os._Environ", "typing", "jsonargparse", "filelock", "cProfile", "slurm_miso", "csv.DictWriter", "_csv.writer"),
    *("_thread.lock", "_thread.RLock", "threading.Condition", "multiprocessing.synchronize", "multiprocessing.context"),
    *("builtins.module", "builtins.frame", "builtins.code", "builtins.traceback", "tempfile.TemporaryDirectory"),
    *("torch.utils.tensorboard", "torch.distributed", "torch.profiler", "torch.autograd.profiler", "weakref.finalize"),
    *("_multiprocessing.SemLock", "matplotlib.RcParams", "matplotlib.backend_bases", "matplotlib.backends"),
    *("torch.Event", "torch.Stream", "torch.cuda.streams", "torch.cuda.graphs"),
)
# These collect rows that are shown later, so those from before the loop are watched.
_TABLES = ("wandb.sdk.data_types.table.Table", "wandb.data_types.Table")
_WATCHED_ALL_THE_SAME = (
    *("rich.table", "rich.tree"),
    *("torch.distributed.algorithms", "torch.distributed.optim"),
    *("multiprocessing.context.Process", "multiprocessing.context.ForkProcess"),
    *("multiprocessing.context.SpawnProcess", "multiprocessing.context.ForkServerProcess"),
)
# These never change, so a checkpoint holds the value, and not the name of an object that may be equal in name only.
_VALUES = ("pathlib", "re", "enum", "datetime", "decimal", "fractions", "uuid", "builtins.slice", "pandas.Timestamp")
# These never change either, or only fill a cache. Some are large, or cannot be pickled.
_CONSTANTS = (
    *("pyarrow", "tokenizers", "sentencepiece", "tiktoken", "regex", "zoneinfo", "dateutil", "pytz", "triton"),
    *("h5py", "lmdb", "builtins.Environment", "builtins.safe_open", "safetensors", "pydantic_core", "jinja2"),
    *("torch.dtype", "torch.device", "torch.layout", "torch.memory_format", "torch.finfo", "torch.iinfo"),
    *("numpy.dtypes", "numpy.dtype", "numpy.ufunc", "numpy._ArrayFunctionDispatcher", "numpy.finfo", "_struct"),
    *(
        "operator",
        "_abc",
        "_csv.Dialect",
        "types.GenericAlias",
        "types.UnionType",
        "builtins.PyCapsule",
        "PIL.ImageFont",
    ),
    *("builtins.getset_descriptor", "builtins.member_descriptor", "builtins.method_descriptor"),
    *("builtins.wrapper_descriptor", "builtins.classmethod_descriptor", "collections._tuplegetter"),
    *("_collections._tuplegetter", "_ctypes.CField", "ctypes.CField", "_cffi_backend.CType", "_cffi_backend.FFI"),
    *("cffi.api.FFI", "cv2.CLAHE", "numba.core", "numba.np", "_json", "numpy.void", "numpy.record"),
    *("matplotlib.colors.ListedColormap", "matplotlib.colors.LinearSegmentedColormap", "matplotlib.font_manager"),
)
# What these classes keep in C is read by an aspect or followed as a reference, or it is no training's state.
_SEEN_IN_C = (
    *(f"builtins.{name}" for name in ("object", "dict", "list", "set", "frozenset", "tuple", "type", "function")),
    *(f"builtins.{name}" for name in ("int", "float", "complex", "str", "bytes", "method", "method-wrapper", "cell")),
    *(f"builtins.{name}" for name in ("property", "staticmethod", "classmethod", "mappingproxy", "instancemethod")),
    *(f"builtins.{name}dict_{view}" for name in ("", "o") for view in ("keys", "values", "items")),
    *("builtins.builtin_function_or_method", "builtins.builtin_method", "builtins.weakref", "builtins.weakproxy"),
    *("collections", "functools", "types.SimpleNamespace", "weakref", "_weakref", "_thread._local"),
    *("_random.Random", "torch", "pandas", "sklearn", "scipy", "yaml", "google._upb"),
)
_POINTER = struct.calcsize("P")


def cached(question: Callable[[type], T]) -> Callable[[type], T]:
    """For a question about a class, which is asked for each of its objects."""
    return lru_cache(maxsize=None)(question)


def full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def is_listed(kind: type, names: tuple[str, ...]) -> bool:
    return f"{full_name(kind)}.".startswith(tuple(f"{name}." for name in names))


def is_unwatched(value: object) -> bool:
    kind: type = type(value)
    return _is_unwatched(kind) or (issubclass(kind, io.IOBase) and is_left_to_the_file_checks(value))


@cached
def _is_unwatched(kind: type) -> bool:
    if issubclass(kind, (torch.nn.Module, torch.Tensor, torch.Generator)) or is_listed(kind, _WATCHED_ALL_THE_SAME):
        return False
    return (
        is_listed(kind, _UNWATCHED)
        or full_name(kind).startswith("torch._")
        or issubclass(kind, types.ModuleType)
        or getattr(kind, "_slurm_miso_stand_in", False) is True
    )


@cached
def is_a_trackers_table(kind: type) -> bool:
    return is_listed(kind, _TABLES)


@cached
def is_of_tqdm(kind: type) -> bool:
    return is_listed(kind, ("tqdm",))


def is_left_to_the_file_checks(file: io.IOBase | object) -> bool:
    """A file that is closed or is being written. A reader has a position, and a file in memory has content."""
    assert isinstance(file, io.IOBase)
    try:
        if file.closed:
            return True
        return not isinstance(file, (io.StringIO, io.BytesIO)) and (file.writable() or not file.readable())
    except (ValueError, AttributeError):  # detached from its buffer, or never opened
        return True


@cached
def is_value(kind: type) -> bool:
    return is_listed(kind, _VALUES) or is_numpy_scalar(kind)


def is_numpy_scalar(kind: type) -> bool:
    names = set(map(full_name, kind.__mro__))
    return "numpy.generic" in names and "numpy.void" not in names


@cached
def is_constant(kind: type) -> bool:
    is_compiled_function = kind.__name__ in ("cython_function_or_method", "fused_cython_function", "nb_func")
    return (is_value(kind) or is_compiled_function or is_listed(kind, _CONSTANTS)) and not hasattr(kind, "__next__")


@cached
def classes_in_c(kind: type) -> tuple[type, ...]:
    """Those of its classes that give an object fields which Python code does not see."""
    return tuple(filter(_adds_fields, kind.__mro__[:-1]))


def _adds_fields(kind: type) -> bool:
    base = kind.__base__ or object
    visible = 0
    if "__slots__" in vars(kind):
        visible += sum(isinstance(member, types.MemberDescriptorType) for member in vars(kind).values())
    if kind.__dictoffset__ and not base.__dictoffset__ and (kind.__dictoffset__ > 0 or kind.__itemsize__):
        visible += 1
    if kind.__weakrefoffset__ > 0 and not base.__weakrefoffset__:
        visible += 1
    return kind.__basicsize__ - base.__basicsize__ > visible * _POINTER or kind.__itemsize__ != base.__itemsize__


@cached
def has_unknown_state_in_c(kind: type) -> bool:
    if issubclass(kind, (type, BaseException)):
        return False
    known = (*_SEEN_IN_C, *_VALUES, *_CONSTANTS)
    return any(not is_listed(it, known) and not _is_a_binding_base(it, kind) for it in classes_in_c(kind))


def _is_a_binding_base(base: type, kind: type) -> bool:
    """pybind11 keeps the fields of every library's classes in one base class, so the class above it decides."""
    if base.__name__ != "pybind11_object":
        return False
    return is_listed(kind.__mro__[kind.__mro__.index(base) - 1], _SEEN_IN_C)
