"""Keeps a parked job's scripts from running their later lines while Slurm requeues it.

Slurm may signal a sub-script before the script that waits for it, and a TERM trap cuts a shell's `wait` short. SIGSTOP
does not help, because Slurm sends SIGCONT first. So the scripts are stopped as a debugger stops them, which SIGCONT
does not undo.
"""

import ctypes
import threading
from collections.abc import Mapping

from slurm_miso.runner import processes
from slurm_miso.runner.log import say

_PTRACE_SEIZE, _PTRACE_INTERRUPT = 0x4206, 0x4207


def _stop(pid: int) -> bool:
    ptrace = ctypes.CDLL(None).ptrace
    return all(ptrace(request, pid, None, None) == 0 for request in (_PTRACE_SEIZE, _PTRACE_INTERRUPT))


class ScriptHold:
    def __init__(self, marks: Mapping[str, str]) -> None:
        self._marks = marks
        self._is_holding, self._closing = threading.Event(), threading.Event()
        # The kernel lets the scripts go when the thread that stopped them ends.
        self._tracer = threading.Thread(target=self._hold, daemon=True)

    def begin(self) -> None:
        self._tracer.start()
        self._is_holding.wait()

    def close(self) -> None:
        self._closing.set()
        if self._tracer.is_alive():
            self._tracer.join()

    def _hold(self) -> None:
        try:
            scripts = processes.scripts_that_could_go_on(self._marks)
            held = [script for script in scripts if _stop(script.pid)]
            if any(processes.has_term_trap(script.pid) for script in scripts if script not in held):
                say("the script traps TERM, and this node forbids ptrace, so the trap and later lines may run now")
        finally:
            self._is_holding.set()
        processes.await_requeue(held, self._closing.is_set)
        processes.end_without_term_traps(held)
