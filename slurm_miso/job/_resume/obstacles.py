"""Objects whose state no checkpoint can hold: it is in C, in another process or thread, or in the GPU's libraries."""

from __future__ import annotations

import ctypes
import importlib.machinery
import re
import sys
import threading
import time
import traceback
import types
from typing import Any, Callable, Iterable

from slurm_miso.job._resume import aspects, contents, kinds, namespaces
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.imports import is_user_module
from slurm_miso.job._resume.pytorch import torch

_COVER_IT = "name an object whose state_dict covers it, or use job.steps"
_PROCESS = f"reaches another process, whose state cannot be saved (end it before the loop, {_COVER_IT})"
_THREAD = "is work in another thread, whose place cannot be saved (do that work in the loop or in a DataLoader)"
_CONNECTION = "is an open connection, and what is behind it cannot be saved (open it for each use, or use job.steps)"
PAGED = "is paged optimizer state, which cannot be put back in managed memory (use an optimizer that is not paged)"
_GPU_LIBRARY = re.compile(r"lib(cuda|nvidia|nvToolsExt|nvtx)")
_BACKGROUND_WRITE_S = 30.0
_LOOK_AGAIN_S = 0.05


def _is_open_database(connection: Any) -> bool:
    try:
        return bool(connection.total_changes >= 0)
    except sys.modules["sqlite3"].ProgrammingError as error:
        return "closed" not in str(error)


# The name of a class, whether an object of it is still in use, and the problem if it is.
_HANDLES: dict[str, tuple[Callable[[Any], object], str]] = {
    "subprocess.Popen": (lambda it: it.poll() is None, _PROCESS),
    "multiprocessing.process.BaseProcess": (lambda it: not it._closed and it._popen and it.exitcode is None, _PROCESS),
    "multiprocessing.connection._ConnectionBase": (lambda it: not it.closed, _PROCESS),
    "multiprocessing.queues.Queue": (lambda it: not it._closed, _PROCESS),
    "multiprocessing.queues.SimpleQueue": (lambda it: not it._reader.closed, _PROCESS),
    "multiprocessing.managers.BaseProxy": (lambda it: True, _PROCESS),
    "multiprocessing.managers.BaseManager": (lambda it: it._process and it._process.is_alive(), _PROCESS),
    "multiprocessing.pool.ThreadPool": (lambda it: it._state == "RUN" and it._cache, _THREAD),
    "multiprocessing.pool.Pool": (lambda it: it._state == "RUN", _PROCESS),
    "concurrent.futures.process.ProcessPoolExecutor": (lambda it: not it._shutdown_thread, _PROCESS),
    "concurrent.futures.thread.ThreadPoolExecutor": (lambda it: not (it._shutdown or it._work_queue.empty()), _THREAD),
    "concurrent.futures._base.Future": (lambda it: not it.done(), _THREAD),
    "threading.Thread": (lambda it: it.is_alive() and it is not threading.current_thread(), _THREAD),
    "_socket.socket": (lambda it: it.fileno() >= 0, _CONNECTION),
    "sqlite3.Connection": (_is_open_database, _CONNECTION),
    "sqlite3.Cursor": (lambda it: _is_open_database(it.connection), _CONNECTION),
}


@kinds.cached
def _handle_rule(kind: type) -> tuple[Callable[[Any], object], str] | None:
    names = (kinds.full_name(base).replace("multiprocess.", "multiprocessing.") for base in kind.__mro__)
    return next((_HANDLES[name] for name in names if name in _HANDLES), None)


def is_handle(kind: type) -> bool:
    """Of a process, a thread or a connection."""
    return _handle_rule(kind) is not None


def may_be_one(value: object) -> bool:
    """Whether `problem_with` may ever find a problem."""
    kind: type = type(value)
    is_of_a_risky_kind = issubclass(kind, (torch.Tensor, torch.optim.Optimizer, torch.nn.RNNBase, types.ModuleType))
    return is_of_a_risky_kind or is_handle(kind) or is_library(kind) or kind.__name__ == "memmap"


def is_beyond_any_state_dict(value: object) -> bool:
    return issubclass(type(value), (torch.Tensor, torch.optim.Optimizer, torch.nn.RNNBase))


def problem_with(value: Any) -> str:
    """The words that follow the object's name in the reason for a pin, or an empty string."""
    kind: type = type(value)
    if rule := _handle_rule(kind):
        is_in_use, problem = rule
        return problem if is_in_use(value) else ""
    if issubclass(kind, (torch.Tensor, torch.optim.Optimizer)) and vars(value).get("is_paged"):
        return PAGED
    if issubclass(kind, torch.nn.RNNBase) and _has_dropout_in_cudnn(value):
        return "has dropout in cuDNN, whose random state cannot be saved (stack single layers, with nn.Dropout between)"
    if is_library(kind) and not _GPU_LIBRARY.search(repr(value)):
        return f"is a C library, whose state cannot be seen ({_COVER_IT})"
    if _is_unknown_extension(value):
        return f"is compiled code, whose state cannot be seen ({_COVER_IT})"
    if kinds.full_name(kind) == "numpy.memmap" and value.mode in ("r+", "w+"):
        return "maps a file for writing (open it with mode='r', or write it in one go with numpy.save)"
    return ""


def is_library(kind: type) -> bool:
    return issubclass(kind, ctypes.CDLL) or kinds.full_name(kind) in ("cffi.api.FFILibrary", "_cffi_backend.Lib")


def unseen(value: object) -> str:
    return f"is a {type(value).__name__[:30]}, whose state in C cannot be seen ({_COVER_IT})"


def _has_dropout_in_cudnn(layer: Any) -> bool:
    is_on_gpu = any(weight.is_cuda for weight in layer.parameters())
    return bool(layer.dropout and layer.num_layers > 1 and is_on_gpu and torch.backends.cudnn.enabled)


def _is_unknown_extension(value: object) -> bool:
    if type(value) is not types.ModuleType:
        return False
    file = str(vars(value).get("__file__"))
    is_compiled = file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    if not is_compiled:
        return False
    is_unknown = is_user_module(value.__name__) or namespaces.is_unknown_library(value.__name__.partition(".")[0])
    return is_unknown and not _links_to_torch(file)


def _links_to_torch(file: str) -> bool:
    """Such an extension holds operators, which work on the tensors that they are given."""
    with open(file, "rb") as library:  # noqa: PTH123
        return any(b"libtorch" in block for block in iter(lambda: library.read(1 << 24), b""))


def _runs_the_users_code(thread: Any) -> bool:
    """As its whole task, or at this moment as a task of a pool."""
    target = vars(thread).get("_target") or vars(thread).get("function") or type(thread).run
    if is_user_module(getattr(getattr(target, "func", target), "__module__", None) or ""):
        return True
    frame = sys._current_frames().get(thread.ident)
    stack = traceback.walk_stack(frame) if frame else ()
    return any(is_user_module(str(it.f_globals.get("__name__"))) for it, _ in stack)


def check_threads(*, waits: bool) -> None:
    """Raises NotResumable. `waits` lets a task end first, such as one that writes a file in the background."""
    deadline_s = time.monotonic() + _BACKGROUND_WRITE_S
    for thread in threading.enumerate():
        while thread is not threading.current_thread() and thread.is_alive() and _runs_the_users_code(thread):
            if not waits or thread.daemon or time.monotonic() > deadline_s:
                raise NotResumable(f"`{thread.name[:40]}` {_THREAD}")
            thread.join(_LOOK_AGAIN_S)


def attributes_in_state_dict(part: Any) -> dict[str, Any]:
    """Those that its `state_dict` or `load_state_dict` mentions, itself or through another of its methods."""
    mentioned: set[str] = set()
    waiting = {"state_dict", "load_state_dict"}
    while waiting:
        mentioned |= waiting
        waiting = {name for code in _code_of(type(part), waiting) for name in aspects.names_in(code)} - mentioned
    return {name: value for name, value in contents.Attributes(part).read().items() if name in mentioned}


def _code_of(kind: type, names: Iterable[str]) -> list[types.CodeType]:
    members = (vars(base).get(name) for base in kind.__mro__ for name in names)
    functions = (it.fget if isinstance(it, property) else getattr(it, "__wrapped__", it) for it in members)
    return [it.__code__ for it in functions if isinstance(it, types.FunctionType)]
