"""Starts and stops a sandbox, by starting and signalling its manager process."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from slurm_miso.errors import MisoError
from slurm_miso.sandbox.layout import Layout, Shape

_PREFIX = "slurm-miso-"
_MANAGER = "slurm_miso.sandbox.manager"
_PARENT = Path("/tmp")  # not TMPDIR: socket paths must be short, and other users must be able to enter


@contextmanager
def running(shape: Shape) -> Iterator[Layout]:
    """Run a sandbox until the block ends or this process dies."""
    layout, manager = _spawn(shape, "attached")
    with manager:  # closes the manager's pipe, and waits for it to clean up
        _await_ready(manager)
        yield layout


def up(shape: Shape) -> Layout:
    layout, manager = _spawn(shape, "detached")
    try:
        _await_ready(manager)
    except BaseException:
        manager.terminate()
        manager.wait()
        raise
    return layout


def down(directory: Path | None) -> Path:
    managers = _detached_managers()
    if directory is None and len(managers) == 1:
        (directory,) = managers
    if directory not in managers or directory is None:
        choices = f"Name one of yours: {', '.join(map(str, managers))}" if managers else "You have no running sandbox."
        raise MisoError(f"{f'no sandbox is up in {directory}' if directory else 'which sandbox?'} {choices}")
    managers[directory].terminate()
    deadline = time.monotonic() + 30
    while directory.exists():
        if time.monotonic() > deadline:
            raise MisoError(f"the sandbox in {directory} has not stopped")
        time.sleep(0.05)
    return directory


def restart_slurm(layout: Layout) -> None:
    if not layout.munge_socket.exists():
        raise MisoError(f"no sandbox is up in {layout.directory}.")
    layout.restart_failure.unlink(missing_ok=True)
    layout.restart_request.touch()
    deadline = time.monotonic() + 120
    while layout.restart_request.exists():
        if time.monotonic() > deadline:
            raise MisoError(f"Slurm did not restart in time. Its logs are in {layout.logs}.")
        time.sleep(0.05)
    if layout.restart_failure.exists():
        raise MisoError(layout.restart_failure.read_text())


def _detached_managers() -> dict[Path, psutil.Process]:
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if words[3:4] == [_MANAGER] and words[5:6] == ["detached"] and process.uids().real == os.getuid():
                found[Path(words[4])] = process
    return found


def _spawn(shape: Shape, attachment: str) -> tuple[Layout, subprocess.Popen[str]]:
    directory = tempfile.mkdtemp(prefix=_PREFIX, dir=_PARENT)
    manager = subprocess.Popen(
        [sys.executable, "-P", "-m", _MANAGER, directory, attachment, msgspec.json.encode(shape).decode()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if attachment == "attached" else subprocess.DEVNULL,
        text=True,
        cwd="/",
        start_new_session=True,  # so that Ctrl-C reaches only the user's command
    )
    return Layout(Path(directory)), manager


def _await_ready(manager: subprocess.Popen[str]) -> None:
    assert manager.stdout
    answer = manager.stdout.readline().strip()
    if answer != "ready":
        raise MisoError(answer or "the sandbox exited during startup")
