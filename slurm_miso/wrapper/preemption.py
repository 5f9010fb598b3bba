"""Finds out when Slurm begins to preempt the job.

At the start of the grace time Slurm sends SIGTERM to the job's steps, and nothing to the batch script. So a wrapper
that is not under `srun` starts an idle step to receive that signal, which spares the controller from being polled.
`scancel` and a time limit send the same signal, so the wrapper then asks Slurm which of them it was.

A preempted job is still RUNNING and has a PreemptTime, whereas one that is cancelled or out of time is COMPLETING.
After the save the wrapper waits to be killed, because Slurm 22.05 does not requeue a job that exits in its grace
time.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from slurm_miso.errors import MisoError
from slurm_miso.job import _slurm_step
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say

_STEP_NAME = "slurm-miso-watch"
_STEP_EXIT_S = 2.0
# Prints a line at its start and for each signal, and ends when its input does. A site may have Slurm send the
# job's --signal in place of SIGTERM.
_PRINT_SIGNALS = """
import os, signal, sys
for name in "TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU":
    signal.signal(signal.Signals["SIG" + name], lambda *_: os.write(1, b"signal\\n"))
os.write(1, b"ready\\n")
sys.stdin.read()
"""


class PreemptionWatch:
    def __init__(self, slurm: OwnJobClient, journal: Journal, on_parked: Callable[[], None]) -> None:
        """`on_parked` is called when the program has stopped and the wrapper begins to wait for Slurm."""
        self._slurm, self._journal, self.on_parked = slurm, journal, on_parked
        self.has_begun = False
        self._step: subprocess.Popen[bytes] | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def ask_slurm(self) -> bool:
        """Whether the job is in its grace time now. It is not once Slurm has begun to kill it, for whatever reason."""
        with suppress(OSError, MisoError):
            if self._journal.has_concurrent_wrappers():
                return False  # the others cannot save, and identical commands could swap checkpoints in the next run
            job = self._slurm.describe()
            if job and job.in_grace_time and job.run == self._journal.run:
                self.has_begun = True
                return True
        return False

    def close(self) -> None:
        if self._step and self._step.stdin:
            self._step.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self._step.wait(_STEP_EXIT_S)

    def _watch(self) -> None:
        if _slurm_step.is_in_step(os.environ):
            self.ask_slurm()  # the signal may have come before this wrapper started
            return
        is_ready = False
        with suppress(OSError):
            self._step = self._slurm.start_step(_STEP_NAME, [sys.executable, "-I", "-S", "-c", _PRINT_SIGNALS])
            for _ in self._step.stdout or ():
                is_ready = True
                self.ask_slurm()
        if not is_ready and not self.ask_slurm():
            say("srun could not start the step that watches for preemption, so the program may not save before one")
