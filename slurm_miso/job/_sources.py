"""Tells the wrapper which of its own modules the program has loaded, so that the wrapper can notice an edit.

It also tells which of the watched files the program writes itself, because a change to those is no edit.
"""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from slurm_miso.job import _request

_NOT_THE_PROGRAMS = (f"{Path(os.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_INSTALLED = ("/site-packages/", "/dist-packages/")
_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset(("exec", "open", "os.rename", "os.remove"))

_watched = {Path(path).name for path in os.environ["SLURM_MISO_WATCHED"].splitlines()}
_told: set[tuple[str, str]] = set()


def _tell(topic: str, name: str) -> None:
    path = os.path.abspath(name)  # noqa: PTH100 - resolving would hide a change to a link
    is_own = not path.startswith(_NOT_THE_PROGRAMS) and not any(folder in path for folder in _INSTALLED)
    if is_own and (topic, path) not in _told:
        _told.add((topic, path))
        _request(topic, path)


def _note_loaded(name: object) -> None:
    if isinstance(name, str) and name.endswith(".py"):
        _tell("loaded", name)


def _note_written(target: Any) -> None:
    if not isinstance(target, int):  # a descriptor
        name = os.fsdecode(target)
        if name.endswith(".py") or name.rpartition("/")[2] in _watched:
            _tell("written", name)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS:
        return
    with contextlib.suppress(Exception):  # an error in this hook would fail the program's own call
        if event == "exec":  # Python runs each module that it imports this way
            _note_loaded(arguments[0].co_filename)
        elif event == "os.rename":
            _note_written(arguments[0])
            _note_written(arguments[1])
        elif event == "os.remove" or arguments[2] & _WRITING:
            _note_written(arguments[0])


for _module in list(sys.modules.values()):
    with contextlib.suppress(AttributeError):  # asking a lazy module in the ordinary way would load it
        _note_loaded(object.__getattribute__(_module, "__dict__").get("__file__"))
sys.addaudithook(_on_audit_event)
