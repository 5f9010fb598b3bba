"""Keeps the forked workers of a PyTorch DataLoader alive when Slurm begins to preempt a program under `srun`.

Slurm sends SIGTERM to each worker too, and the death of one would fail the training before it could save. PyTorch
replaces a worker's handler for that signal, so the worker blocks the signal and a thread receives it instead.
"""

from __future__ import annotations

import os
import signal
import threading
import traceback

from slurm_miso.job import is_being_preempted


def _receive_sigterm() -> None:
    while True:
        if signal.sigwaitinfo({signal.SIGTERM}).si_pid == os.getppid():
            os._exit(0)  # as PyTorch's handler does when the loader ends its workers
        if not is_being_preempted():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
            signal.raise_signal(signal.SIGTERM)
            return


def _after_fork() -> None:
    callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
    if any(code.co_name == "__init__" and code.co_filename.endswith("/data/dataloader.py") for code in callers):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        threading.Thread(target=_receive_sigterm, daemon=True).start()


os.register_at_fork(after_in_child=_after_fork)
