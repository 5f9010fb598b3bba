"""Finds out whether slurmd runs our hooks. If it does not, a MIG job would start on this node without its slice."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

PLUGIN_NAME = "spank_slurm_miso.so"
PLUGSTACK_NAME = "plugstack.conf"  # in the hooks' directory: the line that loads the plugin
_POLL_S = 0.25


def is_loaded(hooks: Path, slurmd_wait_s: float) -> bool:
    """slurmd loads the plugin as it starts, unless the plugin was built for another release of Slurm.

    A slurmd that is down or still starting gets `slurmd_wait_s` to do so. It opens its port after loading its plugins.
    """
    plugin, deadline = (hooks / PLUGIN_NAME).resolve(), time.monotonic() + slurmd_wait_s
    # Each step loads the plugin again, so it must still be on disk.
    if not (plugin.exists() and (hooks / PLUGSTACK_NAME).exists()):
        return False
    while not _is_mapped_in_slurmd(plugin):
        if time.monotonic() >= deadline or _is_slurmd_listening():
            return _is_mapped_in_slurmd(plugin)  # it may have finished starting since the last look
        time.sleep(_POLL_S)
    return True


def _is_mapped_in_slurmd(plugin: Path) -> bool:
    for pid in pids_named("slurmd"):
        with suppress(OSError):  # the process has ended, or is another user's
            if bytes(plugin) in Path(f"/proc/{pid}/maps").read_bytes():
                return True
    return False


def _is_slurmd_listening() -> bool:
    listeners = {it.pid for it in psutil.net_connections("tcp") if it.status == psutil.CONN_LISTEN}
    return not listeners.isdisjoint(pids_named("slurmd"))


def pids_named(name: str) -> Iterator[int]:
    for pid in psutil.pids():
        with suppress(OSError):  # the process has ended
            # psutil's name() may read the command line, which blocks while a process is stuck in a driver.
            if Path(f"/proc/{pid}/comm").read_bytes() == f"{name}\n".encode():
                yield pid
