"""Starting and stopping a sandbox, from outside its keeper."""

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
_KEEPER = "slurm_miso.sandbox.keeper"
_PARENT = Path("/tmp")  # not TMPDIR: socket paths must be short, and other users must be able to enter


@contextmanager
def running(shape: Shape) -> Iterator[Layout]:
    """The sandbox ends with the block, or with this process."""
    layout, keeper = _spawn(shape, "attached")
    with keeper:  # closes the keeper's pipe, and waits for it to clean up
        _await_ready(keeper)
        yield layout


def up(shape: Shape) -> Layout:
    layout, keeper = _spawn(shape, "detached")
    try:
        _await_ready(keeper)
    except BaseException:
        keeper.terminate()
        keeper.wait()
        raise
    return layout


def down(directory: Path | None) -> Path:
    keepers = _detached_keepers()
    if directory is None and len(keepers) == 1:
        (directory,) = keepers
    if directory not in keepers or directory is None:
        choices = f"Name one of yours: {', '.join(map(str, keepers))}" if keepers else "You have none that is up."
        raise MisoError(f"{f'no sandbox is up in {directory}' if directory else 'which sandbox?'} {choices}")
    keepers[directory].terminate()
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
            raise MisoError(f"Slurm has not come back. Its logs are in {layout.logs}.")
        time.sleep(0.05)
    if layout.restart_failure.exists():
        raise MisoError(layout.restart_failure.read_text())


def _detached_keepers() -> dict[Path, psutil.Process]:
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            words = process.cmdline()
            if words[3:4] == [_KEEPER] and words[5:6] == ["detached"] and process.uids().real == os.getuid():
                found[Path(words[4])] = process
    return found


def _spawn(shape: Shape, attachment: str) -> tuple[Layout, subprocess.Popen[str]]:
    directory = tempfile.mkdtemp(prefix=_PREFIX, dir=_PARENT)
    keeper = subprocess.Popen(
        [sys.executable, "-P", "-m", _KEEPER, directory, attachment, msgspec.json.encode(shape).decode()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=None if attachment == "attached" else subprocess.DEVNULL,
        text=True,
        cwd="/",
        start_new_session=True,  # Ctrl-C is for the user's command
    )
    return Layout(Path(directory)), keeper


def _await_ready(keeper: subprocess.Popen[str]) -> None:
    assert keeper.stdout
    answer = keeper.stdout.readline().strip()
    if answer != "ready":
        raise MisoError(answer or "the sandbox stopped as it started")
