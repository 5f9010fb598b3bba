"""Puts a function of ours in the place of a built-in one, such as `open` or `os.stat`."""

from __future__ import annotations

import ctypes
import functools
import gc
import importlib
import os
import sys
from typing import Any, Callable

# These took their own references to built-in functions when they were imported, in some releases of Python.
_MODULES_WITH_COPIES = ("builtins", "io", "_io", "tokenize", "bz2", "tarfile")
_CLASSES_WITH_COPIES = (("pathlib", "_NormalAccessor"), ("glob", "_Globber"), ("glob", "_StringGlobber"))
_CAPABILITIES = ("supports_fd", "supports_dir_fd", "supports_follow_symlinks", "supports_effective_ids")


class Interception:
    """An object and not a function, so that a class which stores it does not make a method of it."""

    def __init__(self, module: Any, name: str, replacement: Callable[..., Any]) -> None:
        """`replacement` gets the original function as its first argument."""
        self._module, self._name, self._original = module, name, getattr(module, name)
        self._call: Callable[..., Any] = functools.partial(replacement, self._original)
        functools.update_wrapper(self, self._original)
        for capability in _CAPABILITIES:
            if self._original in getattr(os, capability):
                getattr(os, capability).add(self)
        self._replace(self._original, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._call(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._module.__name__, self._name)

    def end(self) -> None:
        """Whoever has imported the function by name keeps this object, which now only passes calls on."""
        self._call = self._original
        self._replace(self, self._original)

    def _replace(self, old: object, new: object) -> None:
        for module in (self._module, *filter(None, map(sys.modules.get, _MODULES_WITH_COPIES))):
            for name in [name for name, value in vars(module).items() if value is old]:
                setattr(module, name, new)
        for module_name, class_name in _CLASSES_WITH_COPIES:
            holder = getattr(sys.modules.get(module_name), class_name, None)
            if getattr(holder, self._name, None) is old:
                setattr(holder, self._name, staticmethod(new))  # type: ignore[arg-type]


class ClassMethodInterception:
    """The same for a class in C, such as `datetime`, which refuses assignments and must keep its identity."""

    def __init__(self, kind: type, name: str, replacement: Callable[..., Any]) -> None:
        self._kind, self._name, self._original = kind, name, vars(kind)[name]

        def method(called_on: type, *arguments: Any, **options: Any) -> Any:
            return replacement(self._original.__get__(None, called_on), *arguments, **options)

        self._set(classmethod(method))

    def end(self) -> None:
        self._set(self._original)

    def _set(self, method: object) -> None:
        (attributes,) = gc.get_referents(vars(self._kind))  # the dict behind the read-only view
        attributes[self._name] = method
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._kind))


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
