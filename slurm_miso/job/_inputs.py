"""Tells the wrapper which files the program reads, and reads the first run's copies after a restart.

People edit code and configuration for their next experiment while this one runs or waits. The wrapper keeps the small
files, and notices a change to the others. A module is such an input whenever it is imported. A file that the loop
reads again and again is none, since an undisturbed run would see an edit to it too.
"""

from __future__ import annotations

import array
import atexit
import builtins
import contextlib
import functools
import itertools
import os
import socket
import stat
import sys
import threading
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, Callable, Iterator

from slurm_miso import job
from slurm_miso.job import _folders, _paths, _requests
from slurm_miso.job._interception import Interception

_WRITING = os.O_WRONLY | os.O_RDWR
_EVENTS = frozenset(("open", "import", "os.rename", "os.remove", "os.truncate"))
_MOST_FOLDERS, _MOST_OF_ONE_FOLDER = 50, 4  # of the files that the loop reads; more are a data set

# The wrapper gives the mode, "first" or "again", and a key for each file of which it has a copy.
# The mode becomes "loop" when the loop begins.
_mode, *_keys = os.environ["SLURM_MISO_WATCHED"].split() or ["first"]
_kept = frozenset(_keys)
_pid = os.getpid()
_checkpoints = f"{_folders.of_program(_folders.own_run_id())}{os.sep}"
_versions: dict[str, list[int]] = {}  # of the files that it has read
_written: set[str] = set()  # before the loop
_read_in_loop: dict[str, set[str]] = {}  # by folder
_started_ns = time.time_ns()
_serving = threading.local()
_notes = _requests.connect()  # for the messages that need no answer
_copies_asked_for = itertools.count()


def _note(topic: str, path: str, **details: object) -> None:
    if _notes:
        _requests.send(_notes, topic, path=_requests.name_of(path), **details)


def _is_input(path: str) -> bool:
    is_own_making = path in _written or path.startswith(_checkpoints) or _paths.is_temporary(path)
    return _paths.is_users(path) and not is_own_making


def _note_read(path: str, *, can_be_served: bool) -> None:
    try:
        with _paths.for_ourselves():
            status = os.stat(path)
    except (OSError, ValueError):
        return
    version = [status.st_size, status.st_mtime_ns]
    if not stat.S_ISREG(status.st_mode) or _versions.get(path) == version:
        return
    _versions[path] = version
    is_small = can_be_served and status.st_size <= _requests.LARGEST_KEPT_BYTES
    if is_small and next(_copies_asked_for) < _requests.MOST_KEPT_FILES:
        _requests.ask("keep", path=_requests.name_of(path), version=version)  # before anyone can edit it
    else:
        _note("loaded", path, version=version)


def _has_copy(path: str) -> bool:
    return bool(_kept) and _requests.key_of(path) in _kept and path not in _written


def _first_runs_copy(path: str) -> int | None:
    """A descriptor, if the file has been edited since."""
    channel = _requests.connect() if _has_copy(path) and not _paths.is_for_ourselves() else None
    if not channel:
        return None
    with channel:
        _requests.send(channel, "copy", path=_requests.name_of(path))
        answer, attached, *_ = channel.recvmsg(16, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
    if answer not in (b"same", b"edited"):
        job._stop(f"the first run's copy of {Path(path).name} cannot be read")
    return array.array("i", attached[0][2])[0] if attached else None


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *arguments: Any, **options: Any) -> Any:
    path = _paths.absolute(file)
    is_served = not set(mode) & set("wax+") and (_mode != "loop" or path.endswith(".py"))
    copy = _first_runs_copy(path) if is_served else None
    if copy is not None:
        options["opener"] = lambda *_: copy
    _serving.path = path
    try:
        return original(file, mode, *arguments, **options)
    finally:
        _serving.path = None


def _source_of(path: str) -> bytes | None:
    """The first run's, if the module has been edited since."""
    if _paths.is_installed(path):
        _note_read(path, can_be_served=False)
    elif _is_input(path) and not _has_copy(path):
        _note_read(path, can_be_served=True)
    copy = _first_runs_copy(path)
    if copy is None:
        return None
    with os.fdopen(copy, "rb") as file:
        return file.read()


def _get_code(loader: SourceFileLoader, name: str, original: Any = SourceFileLoader.get_code) -> CodeType | None:
    source = _source_of(_paths.absolute(loader.path))
    if source is None:
        return original(loader, name)  # type: ignore[no-any-return]
    return loader.source_to_code(source, loader.path)  # this leaves __pycache__ to the edited file


def _run_instead_of_script(source: bytes) -> None:
    """Python reads its script in C. But if the script has an importer, as a zip file does, it calls runpy instead."""
    import runpy

    script = sys.argv[0]
    path = script if sys.version_info < (3, 9) else os.path.join(os.getcwd(), script)
    original = runpy._run_module_as_main  # type: ignore[attr-defined]

    def run(*_: object) -> None:
        runpy._run_module_as_main = original  # type: ignore[attr-defined]
        del sys.path_importer_cache[path]
        sys.path[0] = os.path.dirname(os.path.realpath(script))
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(source, path, "exec", dont_inherit=True), namespace)

    sys.path_importer_cache[path] = sys.meta_path[-1]  # type: ignore[assignment]
    runpy._run_module_as_main = run  # type: ignore[attr-defined]


def _before_reading(path: str, mode: str | None) -> None:
    """`mode` is None for `os.open`, which we cannot give a copy."""
    if not _has_copy(path):
        if os.getpid() == _pid and _is_input(path):
            _note_read(path, can_be_served=mode is not None and _mode == "first")
    elif getattr(_serving, "path", None) != path and _first_runs_copy(path) is not None:
        job._stop(f"{Path(path).name} has been edited, and the program reads it in a way that cannot be redirected")


def _before_reading_in_loop(path: str) -> None:
    """The program may keep what it reads once, as a cached function does. A resumed run would read it again."""
    folder = os.path.dirname(path)
    seen = _read_in_loop.get(folder, set())
    is_full = len(seen) > _MOST_OF_ONE_FOLDER if seen else len(_read_in_loop) >= _MOST_FOLDERS
    if is_full or os.getpid() != _pid or not _is_input(path) or path in _versions or _has_copy(path):
        return
    is_again = path in seen
    seen.add(path)
    _read_in_loop[folder] = seen
    if is_again or len(seen) > _MOST_OF_ONE_FOLDER:
        for live in [path] if is_again else seen.copy():
            _note("read_again", live)
    else:
        with contextlib.suppress(OSError, ValueError):
            if os.stat(path).st_mtime_ns < _started_ns:  # otherwise something that this run started has written it
                _note("read_once", path)


def _before_writing(path: str, *, appends: bool = False) -> None:
    if _paths.is_users(path):
        if _mode != "loop" or path.endswith(".py"):
            _written.add(path)
        _note_written(path, appends, _mode == "loop")


@functools.lru_cache(maxsize=4096)
def _note_written(path: str, appends: bool, is_in_loop: bool) -> None:
    _note("written", path, appends=appends, is_in_loop=is_in_loop)


def _on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or _paths.is_for_ourselves():
        return
    if event == "import":
        if arguments[1]:  # only an extension module is named by its file here
            _note_loaded(arguments[1])
        return
    path = _paths.absolute(arguments[0])
    if event == "open" and _mode == "loop" and not arguments[2] & _WRITING:
        _before_reading_in_loop(path)
        return
    if event == "os.rename":
        _before_writing(_paths.absolute(arguments[1]))
    if event != "open":
        _before_writing(path)
        return
    if _mode != "loop" and not arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
        _before_reading(path, None if arguments[2] & _WRITING else arguments[1])
    if arguments[2] & _WRITING:
        _before_writing(path, appends=bool(arguments[2] & os.O_APPEND))


def _note_loaded(name: str) -> None:
    path = _paths.absolute(name)
    if _paths.is_installed(path) or _is_input(path):
        _note_read(path, can_be_served=False)


def _held_by_c() -> Iterator[str]:
    """The files that libraries such as HDF5 hold open or have mapped, which no audit event has shown."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        _, permissions, *_, name = line.split(maxsplit=5)
        if name.startswith(b"/") and permissions != b"rw-s":
            yield os.fsdecode(name)
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if not link.lstat().st_mode & stat.S_IWUSR:
                yield os.readlink(link)


def _begin_loop() -> None:
    global _mode
    if _mode == "first":
        for path in set(filter(_is_input, _held_by_c())) - set(_versions):
            _note_read(path, can_be_served=False)
    _mode = "loop"
    os.environ["SLURM_MISO_WATCHED"] = " ".join([_mode, *_kept])  # for the processes that the loop starts


def _install() -> None:
    script = _paths.absolute(sys.argv[0]) if getattr(sys, "argv", None) else ""
    for module in list(sys.modules.values()):
        with contextlib.suppress(AttributeError, KeyError):  # asking a lazy module in the ordinary way would load it
            _note_loaded(object.__getattribute__(module, "__dict__")["__file__"])
    is_script_to_come = "site" in sys.modules and getattr(sys.modules["site"].__spec__, "_initializing", False)
    if is_script_to_come and not script.endswith((".pyc", ".pyz", ".zip")):
        source = _source_of(script)
        if source is not None:
            _run_instead_of_script(source)
    SourceFileLoader.get_code = _get_code  # type: ignore[assignment,method-assign]
    if _kept:
        Interception(builtins, "open", _open)
    sys.addaudithook(_on_audit_event)
    job._at_loop_start.append(_begin_loop)


if _notes:
    atexit.register(_notes.close)
    _install()
