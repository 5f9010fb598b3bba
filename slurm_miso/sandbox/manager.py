"""The process that runs a sandbox: `python -m slurm_miso.sandbox.manager DIRECTORY attached|detached SHAPE`.

It prints "ready", or the reason why the sandbox could not start. On SIGTERM it kills every process that it started and
removes the directory. In attached mode it does the same when its standard input closes, which happens however its
parent ends.
"""

import ctypes
import getpass
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
import psutil

from slurm_miso.daemon.publisher import publish_sizes
from slurm_miso.errors import MisoError
from slurm_miso.install.removal.daemon_process import running_daemons
from slurm_miso.sandbox.layout import Layout, Shape, program
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

_PR_SET_CHILD_SUBREAPER = 36
_START_S, _STOP_S, _SYNC_S = 90, 20, 60


class SandboxManager:
    def __init__(self, layout: Layout, stopping: threading.Event) -> None:
        self._layout, self._stopping = layout, stopping
        self._services: dict[str, subprocess.Popen[bytes]] = {}
        self.next_sync_s = 0.0

    def start(self, shape: Shape) -> None:
        layout, here = self._layout, self._layout.directory
        layout.create(shape)
        subprocess.run([program("mungekey"), "--create", f"--keyfile={here}/munge.key"], check=True)
        files = (f"--{kind}-file={here}/munge.{kind}" for kind in ("key", "pid", "seed", "log"))
        self._spawn("munged", program("munged"), "--foreground", "--force", f"--socket={layout.munge_socket}", *files)
        self._await("munged", layout.munge_socket.exists)
        if shape.accounting:
            self._start_accounting()
        self._start_slurm(shape)
        if shape.plain:
            return
        config, nodes = layout.config(), list(shape.models_of())
        spool = Spool(Path(config.spool))
        self._await("the nodes' reports", lambda: all(map(spool.read_node, nodes)))
        publish_sizes(config, filter(None, map(spool.read_node, nodes)))
        SlurmCommands(layout.environment()).shut_gate()
        if shape.watch or config.routes:
            for node in nodes:
                self._spawn(f"watch-{node}", "env", f"SLURMD_NODENAME={node}", str(here / "hooks/node_sync"), "watch")
                self._await("the watchers", partial(_is_watched, spool, node))
        if shape.daemon:
            self._spawn("daemon", str(here / "bin/slurm-miso"), "daemon")
            self._await("the daemon", lambda: spool.read_daemon_status() is not None)

    def restart_slurm(self, shape: Shape) -> None:
        """Jobs keep running, as on a real cluster."""
        self._services.pop("daemon", None)  # `uninstall` may have stopped it, which is no failure of Slurm's
        # Stop the controller last: slurmd does not exit while it has a message for an unreachable controller.
        for pattern in ("slurmd-.*", "slurmctld"):
            _stop([self._services.pop(name) for name in list(self._services) if re.fullmatch(pattern, name)])
        self._start_slurm(shape)

    def _start_accounting(self) -> None:
        database = self._layout.database
        self._run(program("mariadb-install-db"), *database.creation_options())
        self._spawn("mariadbd", program("mariadbd"), *database.server_options())
        self._await("MariaDB", lambda: database.listens("StoragePort"))
        self._spawn("slurmdbd", program("slurmdbd"), "-D")
        self._await("slurmdbd", lambda: database.listens("DbdPort"))
        for entity in ("cluster sandbox", "account main", f"user {getpass.getuser()} account=main"):
            self._run(program("sacctmgr"), "--immediate", "add", *entity.split())

    def _start_slurm(self, shape: Shape) -> None:
        self._spawn("slurmctld", program("slurmctld"), "-D", "-i")
        self._await("slurmctld", lambda: (self._layout.directory / "slurmctld/clustername").exists())
        for node in shape.models_of():
            self._spawn(f"slurmd-{node}", program("slurmd"), "-D", "-N", node)
        self._await("the nodes", SlurmCommands(self._layout.environment()).has_heard_from_all_nodes)
        self.sync_nodes(shape)

    def sync_nodes(self, shape: Shape) -> None:
        """Does the work of the systemd timer, once slurm-miso is installed."""
        self.next_sync_s = time.monotonic() + _SYNC_S
        hook = self._layout.directory / "hooks/node_sync"
        for node in shape.models_of():
            variables = {"SLURM_CONF": str(self._layout.slurm_conf), "SLURMD_NODENAME": node}
            with suppress(OSError):
                subprocess.run([hook], env=variables, cwd="/", stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)

    def _run(self, *command: str) -> None:
        done = subprocess.run(command, env=self._layout.environment(), cwd="/", capture_output=True, text=True)
        if done.returncode:
            raise MisoError(f"the sandbox's {Path(command[0]).name} failed: {(done.stderr or done.stdout)[-400:]}")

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
                    log_tail = (self._layout.logs / f"{name}.out").read_text(errors="replace").splitlines()[-3:]
                    raise MisoError(f"the sandbox's {name} stopped: {' '.join(log_tail)}")
            if self._stopping.wait(0.05) or time.monotonic() > deadline:
                raise MisoError(f"the sandbox gave up waiting for {what}")


def _is_watched(spool: Spool, node: str) -> bool:
    return WatchedRuns(spool).read_latest(node) is not None


def _stop(services: list[subprocess.Popen[bytes]]) -> None:
    for service in services:
        service.terminate()
    for service in services:
        with suppress(subprocess.TimeoutExpired):
            service.wait(_STOP_S)
        service.kill()
        service.wait()


def _reap() -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _kill_other_daemons(layout: Layout) -> None:
    """One that the user started by hand is not a descendant."""
    with suppress(MisoError, psutil.Error):
        for daemon in running_daemons(Path(layout.config().state_dir)):
            daemon.kill()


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


def _restart(manager: SandboxManager, layout: Layout, shape: Shape) -> None:
    """If Slurm rejects its slurm.conf, keep the sandbox, so that the user can correct the file and try again."""
    try:
        manager.restart_slurm(shape)
    except MisoError as error:
        layout.restart_failure.write_text(str(error))
    layout.restart_request.unlink()


def main(directory: str, attachment: str, shape: str) -> None:
    # slurmstepd detaches itself. As a subreaper this process stays its ancestor, and can find it and the jobs.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.umask(0o022)
    stopping = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: stopping.set())
    if attachment == "attached":
        threading.Thread(target=_watch_owner, args=(stopping,), daemon=True).start()
    try:
        layout, wanted = Layout(Path(directory)), msgspec.json.decode(shape, type=Shape)
        manager = SandboxManager(layout, stopping)
        manager.start(wanted)
        print("ready", flush=True)
        while not stopping.wait(0.5):
            _reap()
            if layout.restart_request.exists():
                _restart(manager, layout, wanted)
            elif time.monotonic() > manager.next_sync_s:
                manager.sync_nodes(wanted)
    except MisoError as error:
        with suppress(BrokenPipeError):
            os.write(1, " ".join(str(error).split()).encode() + b"\n")
    finally:
        _kill_descendants()
        _kill_other_daemons(Layout(Path(directory)))
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
