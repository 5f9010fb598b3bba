"""Ways to break a running sandbox."""

import os
import signal
from contextlib import contextmanager, suppress

import psutil

from slurm_miso.daemon.loop import Daemon
from slurm_miso.daemon.settings import Settings
from slurm_miso.errors import MisoError
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.spool.layout import Spool
from tests.helpers import wait_for


def spool_of(cluster):
    return Spool(cluster.layout.directory / "spool")


@contextmanager
def frozen(cluster, pid_file):
    pid = int((cluster.layout.directory / pid_file).read_text())
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@contextmanager
def spool_gone(cluster):
    root = spool_of(cluster).root
    moved = root.rename(root.with_name("elsewhere"))
    try:
        yield
    finally:
        moved.rename(root)


def wrapper_of(cluster, job):
    for process in psutil.process_iter(["environ", "cmdline"]):
        variables = process.info["environ"] or {}
        is_here = variables.get("SLURM_MISO_SPOOL") == str(spool_of(cluster).root)
        if is_here and variables.get("SLURM_MISO_JOB") == job and "run" in process.info["cmdline"][:5]:
            return process
    raise AssertionError(f"job {job} has no wrapper")


class HandCranked:
    """The real daemon, which ticks only when the test says so."""

    def __init__(self, cluster):
        self._daemon = Daemon(Settings.load(cluster.layout.config_path), SlurmCommands(cluster.environment))

    def tick(self):
        with suppress(MisoError):
            decision = self._daemon.tick()
            print(*decision.actions, sep="\n", end="\n" * bool(decision.actions))
            return [str(action) for action in decision.actions]
        return []

    def until(self, condition):
        return wait_for(lambda: condition() or (self.tick() and None))

    def until_it_does(self, words):
        wait_for(lambda: any(words in action for action in self.tick()))
