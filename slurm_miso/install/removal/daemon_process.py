"""Stops the daemon, which is found by its open lock file. It writes no pid file, because that could become stale."""

import time
from contextlib import suppress
from pathlib import Path

import psutil

from slurm_miso.errors import MisoError

_STOP_S = 60


def running_daemons(state_dir: Path) -> list[psutil.Process]:
    named = (it for it in psutil.process_iter(["cmdline"]) if "daemon" in (it.info["cmdline"] or ()))
    return [process for process in named if _holds_lock(process, state_dir)]


def stop_daemon(state_dir: Path) -> bool:
    """Returns whether it was running."""
    daemons = running_daemons(state_dir)
    for daemon in daemons:
        with suppress(psutil.NoSuchProcess):
            daemon.terminate()
        deadline = time.monotonic() + _STOP_S
        while _holds_lock(daemon, state_dir):
            if time.monotonic() > deadline:
                raise MisoError(f"the daemon, process {daemon.pid}, has not stopped. End it, and run this again.")
            time.sleep(0.05)
    return bool(daemons)


def _holds_lock(process: psutil.Process, state_dir: Path) -> bool:
    with suppress(psutil.Error):
        return any(file.path == str((state_dir / "daemon.lock").resolve()) for file in process.open_files())
    return False
