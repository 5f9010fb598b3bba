"""Runs a function when the program imports a module, and tells the user's code from that of libraries."""

from __future__ import annotations

import importlib.util
import os
import sys
from functools import lru_cache
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from slurm_miso.job import _paths

_LIBRARY_FOLDERS = (os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__)))  # noqa: PTH120


@lru_cache(maxsize=None)
def is_user_file(path: str) -> bool:
    in_library = "site-packages" in path or "dist-packages" in path
    if in_library or path.startswith(("<frozen", *(folder + os.sep for folder in _LIBRARY_FOLDERS))):
        return False
    folders = (folder for folder in sys.path if folder and path.startswith(folder + os.sep))
    return not any(path[len(folder) + 1 :] in _installed_files(folder) for folder in folders)


@lru_cache(maxsize=None)
def _installed_files(folder: str) -> frozenset[str]:
    """What `pip install --target` has put in a folder, which may also hold the user's own modules."""
    with _paths.for_ourselves():
        records = [record.read_text(errors="replace") for record in Path(folder).glob("*.dist-info/RECORD")]
    return frozenset(line.partition(",")[0] for record in records for line in record.splitlines())


def is_user_module(name: str) -> bool:
    # torch.ops and other lazy modules answer any attribute, so the name is looked up in the module's own dict.
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return name == "__main__" or (isinstance(path, str) and os.path.isabs(path) and is_user_file(path))  # noqa: PTH117


class _Finder:
    """Lets the usual finders locate a module, and only adds a call after the module's code has run."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.waiting or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.discard(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, lambda: self.waiting.pop(name, []))  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, callbacks: Callable[[], list[Callable[[Any], None]]]) -> None:
        self._loader, self._callbacks = loader, callbacks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for callback in self._callbacks():
            callback(module)


_finder = _Finder()


def after_import(name: str, callback: Callable[[Any], None]) -> None:
    """Calls `callback` with the module: now if the program has imported it, and otherwise when it does."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    _finder.waiting.setdefault(name, []).append(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
