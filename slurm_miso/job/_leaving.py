"""Ends a program whose training is not over, so that its `finally`, `except` and `atexit` code does not run."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import multiprocessing
import os
import signal
import sys
import threading
from typing import Any, NoReturn

# These files are not valid until they are closed, which a `with` block would have done. Outer layers come first.
_NEED_CLOSING = (
    ("tarfile", "TarFile"),
    ("zipfile", "ZipFile"),
    ("shelve", "Shelf"),
    ("h5py", "File"),
    ("pyarrow.parquet", "ParquetWriter"),
    ("gzip", "GzipFile"),
    ("bz2", "BZ2File"),
    ("lzma", "LZMAFile"),
)
_THREADS_S = 25.0  # the wrapper kills the program after 30 s
_BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def _instances_of(kinds: tuple[type, ...]) -> list[Any]:
    """In the order of `kinds`. `isinstance` would ask lazy proxies for their class, and so run their code."""
    found = [it for it in gc.get_objects() if issubclass(type(it), kinds)]
    return [it for kind in kinds for it in found if issubclass(type(it), kind)]


def python_files() -> list[Any]:
    """The open files on a disk that Python code writes to, text files before the buffers under them."""
    found = []
    for file in _instances_of(_BUFFERED):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, detached, or not on a disk
            if file.writable() and file.fileno() > 2 and file.seekable():
                found.append(file)
    return found


def flush_files() -> None:
    """Raises OSError if a file's content cannot be written."""
    for file in python_files():
        file.flush()
    for writer in gc.get_objects():
        if type(writer).__name__ == "EventFileWriter":
            with contextlib.suppress(RuntimeError, ValueError, OSError):  # the program has closed it
                writer.flush()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def close_archives() -> None:
    kinds = tuple(getattr(sys.modules[module], name) for module, name in _NEED_CLOSING if module in sys.modules)
    for archive in _instances_of(kinds):
        with contextlib.suppress(OSError, ValueError):  # the program has closed the file under it
            archive.close()


def exit_after_save(status: int) -> NoReturn:
    """A thread may be writing the checkpoint in the background, or waiting for a `finally` block to stop it."""
    impatience = threading.Timer(_THREADS_S, _close_and_exit, [status])
    impatience.daemon = True
    impatience.start()
    try:
        threading._shutdown()  # type: ignore[attr-defined]
    finally:
        _close_and_exit(status)


def _close_and_exit(status: int) -> NoReturn:
    try:
        flush_files()
        close_archives()
        flush_files()
    finally:
        exit_now(status)


def exit_now(status: int) -> NoReturn:
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # PyTorch raises an error when a worker ends
    for child in multiprocessing.active_children():
        if child.daemon:
            child.terminate()
    os._exit(status)
