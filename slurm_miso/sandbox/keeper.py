"""The process that owns a sandbox: `python -m slurm_miso.sandbox.keeper DIRECTORY attached|detached SHAPE`.

It prints "ready" or why not. On SIGTERM, or when an attached owner's pipe closes, however that owner ended, it
kills all that it started and removes the directory.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
import psutil

from slurm_miso.daemon.publisher import publish_sizes
from slurm_miso.errors import MisoError
from slurm_miso.sandbox.layout import Layout, Shape, program
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool

_PR_SET_CHILD_SUBREAPER = 36
_START_S = 90


class Keeper:
    def __init__(self, layout: Layout, stopping: threading.Event) -> None:
        self._layout, self._stopping = layout, stopping
        self._services: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, shape: Shape) -> None:
        layout, here = self._layout, self._layout.directory
        layout.create(shape)
        subprocess.run([program("mungekey"), "--create", f"--keyfile={here}/munge.key"], check=True)
        files = (f"--{kind}-file={here}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        self._spawn("munged", program("munged"), "--foreground", "--force", f"--socket={layout.munge_socket}", *files)
        self._await("munged", layout.munge_socket.exists)
        self._spawn("slurmctld", program("slurmctld"), "-D", "-i")
        self._await("slurmctld", lambda: (here / "slurmctld/clustername").exists())
        nodes = list(shape.models_of())
        for node in nodes:
            self._spawn(f"slurmd-{node}", program("slurmd"), "-D", "-N", node)  # it runs `node sync` as it starts

        config, slurm = layout.config(), SlurmCommands(layout.environment())
        spool = Spool(Path(config.spool))
        self._await("the nodes' reports", lambda: all(map(spool.read_node, nodes)))
        publish_sizes(config, filter(None, map(spool.read_node, nodes)))
        self._await("the nodes", lambda: all(node.usable for node in slurm.cluster().nodes.values()))
        slurm.shut_gate()
        if shape.daemon:
            self._spawn("daemon", str(here / "bin/slurm-miso"), "daemon")
            self._await("the daemon", lambda: spool.read_board() is not None)

    def _spawn(self, name: str, *command: str) -> None:
        with (self._layout.logs / f"{name}.out").open("ab") as log:
            self._services[name] = subprocess.Popen(
                command,
                env=self._layout.environment(),
                cwd=self._layout.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _await(self, what: str, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_S
        while not holds():
            for name, service in self._services.items():
                if service.poll() is not None:
                    last_words = (self._layout.logs / f"{name}.out").read_text(errors="replace").splitlines()[-3:]
                    raise MisoError(f"the sandbox's {name} stopped: {' '.join(last_words)}")
            if self._stopping.wait(0.05) or time.monotonic() > deadline:
                raise MisoError(f"the sandbox gave up waiting for {what}")


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        time.sleep(0.01)
        _reap()


def _watch_owner(stopping: threading.Event) -> None:
    os.read(0, 1)
    stopping.set()


def main(directory: str, attachment: str, shape: str) -> None:
    # slurmstepd detaches itself. As its reaper we stay its ancestor, and so can find it and the jobs.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.umask(0o022)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    if attachment == "attached":
        threading.Thread(target=_watch_owner, args=(stopping,), daemon=True).start()
    try:
        Keeper(Layout(Path(directory)), stopping).start(msgspec.json.decode(shape, type=Shape))
        print("ready", flush=True)
        while not stopping.wait(0.5):
            _reap()
    except MisoError as error:
        with suppress(BrokenPipeError):
            os.write(1, " ".join(str(error).split()).encode() + b"\n")
    finally:
        _kill_descendants()
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
