"""The program's running functions, and the `for` statements in them that draw from one of our iterators."""

from __future__ import annotations

import ctypes
import dis
import gc
import inspect
import socket
import sys
import types
from types import FrameType
from typing import Any, Iterator

from slurm_miso.job._resume import figures, namespaces
from slurm_miso.job._resume.contents import Aspect, Globals, Locals
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.imports import is_user_file, is_user_module
from slurm_miso.job._resume.kinds import REPORTING_PACKAGES
from slurm_miso.job._resume.pytorch import IS_INSTALLED

_ITERATING = ("FOR_ITER", "SEND", "YIELD_FROM")
_STARTING_A_PROGRAM = ("system", "fork_exec", "posix_spawn", "posix_spawnp")
_SENDING = ("connect", "connect_ex", "send", "sendall", "sendto", "sendmsg")
_COLLECTING = ("LIST_APPEND", "SET_ADD", "MAP_ADD")


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def stack() -> list[FrameType]:
    """Innermost first, without our own frames."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not _module_of(frame).startswith("slurm_miso.job"):
            frames.append(frame)
        frame = frame.f_back
    return frames


def consumers() -> list[FrameType]:
    """The generators through which the item that we are asked for will pass, and the function that it ends up in."""
    frames = stack()
    last = next(number for number, it in enumerate(frames) if not it.f_code.co_flags & inspect.CO_GENERATOR)
    return frames[: last + 1]


def user_frames() -> list[FrameType]:
    return [frame for frame in stack() if is_user_file(frame.f_code.co_filename)]


def variables_of(frames: list[FrameType], label: str) -> dict[str, Aspect]:
    return {
        f"{label} {number}": Locals(frame)
        for number, frame in enumerate(frames)
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and _module_of(frame).partition(".")[0] not in ("tqdm", "rich")
    }


def program_variables(frames: list[FrameType]) -> dict[str, Aspect]:
    """The local variables of these frames, and the global variables of all the user's modules and of its libraries."""
    modules = {name: vars(sys.modules[name]) for name in sorted(sys.modules) if is_user_module(name)}
    modules.pop("__mp_main__", None)  # multiprocessing's second name for __main__
    modules.update({_module_of(it): it.f_globals for it in frames if is_user_file(it.f_code.co_filename)})
    own = {**variables_of(frames, "frame"), **{name: Globals(namespace) for name, namespace in modules.items()}}
    switches = {"torch": namespaces.TorchSwitches()} if IS_INSTALLED else {}
    return {**namespaces.of_libraries(own.values()), **own, **figures.of_pyplot(), **switches}


def places(frames: list[FrameType]) -> list[tuple[types.CodeType, int]]:
    return [(frame.f_code, frame.f_lineno) for frame in frames]


class ForLoop:
    """The `for` statement that is asking `iterator` for its next item, with all that stands between the two."""

    def __init__(self, iterator: object) -> None:
        frames = consumers()
        self._line = f"line {frames[-1].f_lineno}"
        self._is_plain = all(map(_is_in_a_plain_for, frames))
        self._wrappers = _wrappers_around(iterator, frames)

    def iterators(self) -> list[object]:
        return self._wrappers

    def counts(self) -> list[int]:
        """Those of each `enumerate`. Raises NotResumable if the loop holds anything else that we cannot set."""
        if not self._is_plain:
            raise NotResumable(f"{self._line} does not draw its items with a plain `for` statement")
        for wrapper in self._wrappers:
            if type(wrapper) not in (enumerate, filter, types.GeneratorType):
                raise NotResumable(f"{self._line} draws its items through {type(wrapper).__name__}()")
        counters = [it for it in self._wrappers if type(it) is enumerate]
        if any(_count_field(it).value != _count(it) for it in counters):
            raise NotResumable(f"this Python does not let the enumerate() of {self._line} be resumed")
        return [_count(it) for it in counters]

    def set_counts(self, counts: list[int]) -> None:
        for counter, count in zip((it for it in self._wrappers if type(it) is enumerate), counts):
            if _count_field(counter).value == _count(counter):
                _count_field(counter).value = count

    def advance_counts(self, items: int) -> None:
        self.set_counts([_count(it) + items for it in self._wrappers if type(it) is enumerate])


def _count(counter: Any) -> int:
    return int(counter.__reduce__()[1][1])


def _count_field(counter: object) -> ctypes.c_ssize_t:
    """An enumerate object has no method that sets its count, which is its first field. Callers read it first."""
    return ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__)


def _is_in_a_plain_for(frame: FrameType) -> bool:
    """A comprehension keeps what it has collected so far where no variable shows it."""
    instructions = list(dis.get_instructions(frame.f_code))
    here = max(number for number, it in enumerate(instructions) if it.offset <= frame.f_lasti)
    if instructions[here].opname != "FOR_ITER":
        nearby = instructions[max(0, here - 2) : here + 2]  # releases differ in where they leave a `yield from`
        return any(it.opname in _ITERATING[1:] for it in nearby)
    body = [it.opname for it in instructions[here:] if it.offset < instructions[here].argval]
    return not any(name in _COLLECTING for name in body[-3:])


def _wrappers_around(iterator: object, frames: list[FrameType]) -> list[object]:
    """A frame does not show the iterators that its `for` statements hold, but the garbage collector knows them."""
    objects = gc.get_objects()
    kinds = {it for it in set(map(type, objects)) if it.__module__ in ("builtins", "itertools")}
    kinds = {it for it in kinds if hasattr(it, "__next__")}
    candidates = [it for it in objects if type(it) in kinds]
    generators = {it.gi_frame: it for it in candidates if type(it) is types.GeneratorType and it.gi_running}
    in_c = [it for it in candidates if type(it) is not types.GeneratorType]
    found: list[object] = []
    for source in (iterator, *(generators[frame] for frame in frames if frame in generators)):
        layer = [source]
        while layer:
            found += layer
            layer = [it for it in in_c if any(held is inner for held in _held_by(it) for inner in layer)]
    return found[1:]


def _held_by(wrapper: object) -> Iterator[object]:
    if "iterator" not in type(wrapper).__name__:  # an iterator over a list or a tuple draws nothing from its elements
        for held in gc.get_referents(wrapper):
            yield from held if type(held) is tuple else (held,)


def _effect_of(function: Any, caller: str) -> str:
    """Of a function in C. The workers of a DataLoader, and our own messages, have none."""
    if caller.startswith(("slurm_miso.", "multiprocessing.")):
        return ""
    owner = function.__self__
    module = owner.__name__ if type(owner) is types.ModuleType else type(owner).__module__
    if module in ("posix", "_posixsubprocess") and function.__name__ in _STARTING_A_PROGRAM:
        return "start a program"
    if module in ("sqlite3", "_sqlite3"):
        return "use a database"
    return "use the network" if isinstance(owner, socket.socket) and function.__name__ in _SENDING else ""


class SideEffectWatch:
    """Notices whether some lines run a model, save a file with PyTorch, log to a tracker or reach outside."""

    def __init__(self) -> None:
        self.seen = "are being profiled" if sys.getprofile() else ""
        if not self.seen:
            sys.setprofile(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        module = _module_of(frame)
        if event == "c_call":
            self.seen = _effect_of(argument, module)
        elif event != "call":
            return
        elif module == "torch.nn.modules.module" and frame.f_code.co_name == "_call_impl":
            self.seen = "run the model"
        elif module == "torch.serialization" or module.startswith("safetensors"):
            self.seen = "save or load a checkpoint"
        elif module.partition(".")[0] in REPORTING_PACKAGES or module.startswith("torch.utils.tensorboard"):
            self.seen = "log to a tracker"
        if self.seen:
            self.stop()

    def stop(self) -> None:
        if sys.getprofile() == self._on_call:
            sys.setprofile(None)
