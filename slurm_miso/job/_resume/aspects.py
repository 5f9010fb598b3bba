"""Chooses the aspects that cover an object, and lists the references from it that cannot change."""

from __future__ import annotations

import collections
import dis
import functools
import gc
import threading
import traceback
import types
import weakref
from typing import Any

from slurm_miso.job._resume import contents, figures, hidden, kinds
from slurm_miso.job._resume.contents import Aspect
from slurm_miso.job._resume.imports import is_user_file, is_user_module
from slurm_miso.job._resume.pytorch import torch

_SEE_THROUGH = (property, staticmethod, classmethod, types.MappingProxyType, types.CellType, types.MethodWrapperType)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def of(value: Any) -> list[Aspect] | None:
    """None for an object that we cannot see into."""
    kind = type(value)
    if issubclass(kind, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        return [contents.Tensor(value), contents.Attributes(value)]
    if issubclass(kind, type):
        return [contents.ClassAttributes(value)] if is_user_module(value.__module__) else []
    if kind is types.FunctionType:
        is_users = is_user_module(value.__module__ or "")
        return [contents.Closure(value), contents.Attributes(value)] if is_users else []
    if is_a_counting_bar(value):
        return [contents.Count(value)]
    if figures.figure_around(value):
        return []  # its figure is watched as a whole
    has_attributes = bool(kind.__dictoffset__ or contents.slots_of(kind))
    if state := hidden.state_of(value):
        is_subclass = is_user_module(kind.__module__) or kind.__name__ == "MaskedArray"
        return [state, contents.Attributes(value)] if has_attributes and is_subclass else [state]
    if kinds.has_unknown_state_in_c(kind):
        return None
    found: list[Aspect] = []
    if issubclass(kind, dict):
        found.append(contents.Items(value))
    elif issubclass(kind, (list, set, collections.deque)):
        found.append(contents.Collection(value))
    if has_attributes:
        found.append(contents.Attributes(value))
    return found


def is_a_counting_bar(value: Any) -> bool:
    """A tqdm bar that the program updates itself, and whose `n` it may use as its step."""
    kind: type = type(value)
    return kinds.is_of_tqdm(kind) and getattr(value, "iterable", ()) is None and hasattr(value, "n")


def is_a_tally_in_use(value: Any) -> bool:
    """A tracker's table, or an open bar whose count the program's running code may read."""
    kind: type = type(value)
    if kinds.is_a_trackers_table(kind):
        return True
    if not kinds.is_of_tqdm(kind) or getattr(value, "disable", True):
        return False
    codes = (frame.f_code for frame, _ in traceback.walk_stack(None))
    return any("n" in names_of_attributes(code) for code in codes if is_user_file(code.co_filename))


def names_of_attributes(code: types.CodeType) -> set[str]:
    return {it.argval for it in dis.get_instructions(code) if it.opname == "LOAD_ATTR"}


def fixed_references(value: Any) -> list[Any]:
    """Such as a tuple's elements, a method's object, or a class of the user's."""
    kind = type(value)
    if issubclass(kind, tuple):
        return list(value)
    if kind is types.MethodType or kind.__name__ == "partial":
        return gc.get_referents(value)
    if figure := figures.figure_around(value):
        return [figure]
    classes = value.__bases__ if issubclass(kind, type) else (kind,)
    return [*(it for it in classes if is_user_module(it.__module__)), *_held_in_c(value)]


def _held_in_c(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, (*_SEE_THROUGH, *_DICT_VIEWS)):
        return gc.get_referents(value)
    if kind is types.BuiltinMethodType:
        return [value.__self__]
    if kind is memoryview:
        return [_viewed_by(value)]
    if issubclass(kind, threading.local):
        return [value.__dict__]
    if issubclass(kind, collections.defaultdict):
        return [value.default_factory]
    if issubclass(kind, torch.jit.ScriptModule):
        return [*value.parameters(), *value.buffers()]
    if hidden.is_array(value):
        elements = [value.ravel().tolist()] if value.dtype.kind == "O" else []
        return elements if value.flags.writeable else [*elements, value.base]
    return []


def _viewed_by(view: memoryview) -> object:
    try:
        return view.obj
    except ValueError:  # released
        return None


def unordered_references(value: Any) -> list[Any]:
    """What an object holds under no name that another run would give it too."""
    kind = type(value)
    if issubclass(kind, (set, frozenset)):
        return list(value)
    if issubclass(kind, dict):
        return list(dict.keys(value))
    if issubclass(kind, weakref.ref):
        return [weakref.ref.__call__(value)]
    if kind is functools._lru_cache_wrapper and is_user_module(value.__module__ or ""):
        return _cached_results(value)
    return []


def _cached_results(function: Any) -> list[Any]:
    """The cache itself may grow, since a resumed run fills it again."""
    held = [it for it in gc.get_referents(function) if it is not vars(function)]
    cache = next(it for it in reversed(held) if type(it) is dict)
    return [*(it for it in held if it is not cache), *cache.values()]


def globals_used_by(value: Any) -> list[contents.NamedGlobals]:
    """By a function of the user's, or by the special methods of a class of the user's."""
    if not (issubclass(type(value), (type, types.FunctionType)) and is_user_module(value.__module__ or "")):
        return []
    if issubclass(type(value), type):
        methods = [it for name, it in vars(value).items() if name.startswith("__") and name != "__init__"]
        return [used for it in methods if type(it) is types.FunctionType for used in globals_used_by(it)]
    variables = _globals_in(value.__code__)
    named = [it for name, it in value.__globals__.items() if name in variables]
    modules = [vars(it) for it in named if type(it) is types.ModuleType and is_user_module(it.__name__)]
    in_modules = [contents.NamedGlobals(namespace, names_in(value.__code__)) for namespace in modules]
    return [contents.NamedGlobals(value.__globals__, variables), *in_modules]


def _globals_in(code: types.CodeType) -> frozenset[str]:
    inner = (_globals_in(it) for it in code.co_consts if isinstance(it, types.CodeType))
    return frozenset(it.argval for it in dis.get_instructions(code) if it.opname.endswith("_GLOBAL")).union(*inner)


def names_in(code: types.CodeType) -> frozenset[str]:
    """The global variables and attributes that the code mentions."""
    inner = (names_in(it) for it in code.co_consts if isinstance(it, types.CodeType))
    return frozenset(code.co_names).union(*inner)
