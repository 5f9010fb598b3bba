"""The wrapper's reads and writes of the spool, in a thread of their own, so that a slow spool stalls nothing."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import WAITING, Order, Report
from slurm_miso.runner import sharing
from slurm_miso.runner.journal import Journal, Stint
from slurm_miso.runner.redirects import TOO_MUCH, Redirects
from slurm_miso.spool.files import write_message
from slurm_miso.spool.layout import REPORT_NAME

_WAITING_POLL_S = 0.05
_MEMORY_POLL_S, _MPS_POLL_S = 2.0, 1.0
_FLUSH_S = 5.0


def say(text: str) -> None:
    with suppress(OSError):
        print(f"slurm-miso: {text}", file=sys.stderr, flush=True)


def _waits(report: Report | None) -> bool:
    return report is not None and report.phase in WAITING


class SpoolLink:
    def __init__(self, journal: Journal, redirects: Redirects) -> None:
        self._journal, self._redirects = journal, redirects
        self._poll_s = float(os.environ.get("SLURM_MISO_POLL_S", "1"))
        self._began_s = time.monotonic()
        self._report: Report | None = None
        self._written: Report | None = None
        self._stint: Stint | None = None
        self._order: Order | None = None
        self._pinned_because = journal.pinned_because()
        self._used_mib = 0
        self._warned = self._under_mps = False
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()
        threading.Thread(target=self._sample_memory, daemon=True).start()
        if sharing.is_shared():
            threading.Thread(target=self._await_mps, daemon=True).start()

    def publish(self, report: Report) -> None:
        before, self._report = self._report, replace(report, under_mps=self._under_mps)
        if not before or (before.phase, before.move, before.can_save) != (report.phase, report.move, report.can_save):
            self._wake.set()

    def order(self) -> Order | None:
        return self._order

    def pinned_because(self) -> str:
        return self._pinned_because

    def used_mib(self) -> int:
        return self._used_mib

    def say(self, text: str) -> None:
        say(text)

    def park(self, report: Report) -> None:
        self._stint = self.stint(report)

    def stint(self, report: Report) -> Stint:
        size = os.environ.get("SLURM_MISO_PROFILE", "?"), int(os.environ.get("SLURM_MISO_MEMORY_MIB", "0"))
        seconds = time.monotonic() - self._began_s
        return Stint(report.stage, *size, seconds, report.batches, report.rate, report.peak_mib, report.peak_is_exact)

    def requeue(self) -> None:
        say("the daemon has not requeued the job, so it requeues itself")
        try:
            subprocess.Popen(["scontrol", "requeue", self._journal.job_id])
        except OSError as error:
            say(f"cannot run scontrol: {error.strerror}")

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_FLUSH_S)

    def _exchange(self) -> None:
        while True:
            is_last = self._closing.is_set()
            self._wake.clear()
            self._attempt(self._write)
            if is_last:
                return
            self._attempt(self._read)
            self._wake.wait(_WAITING_POLL_S if _waits(self._written) else self._poll_s)

    def _attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except (OSError, MisoError) as error:
            if not self._warned:
                self._warned = True
                say(f"trouble with the spool, so the job may not be resized, but it runs on: {error}")

    def _write(self) -> None:
        report = self._report  # read first: a stint is always set before the report that says "parked"
        if self._stint:
            stint, self._stint = self._stint, None
            self._redirects.keep()
            self._journal.add_stint(stint)
        if report and report is not self._written:
            if _waits(report) and not _waits(self._written) and not self._pinned_because:
                self._redirects.keep()  # a job whose output cannot be kept must not be told to go
            write_message(self._journal.directory / REPORT_NAME, report, mode=0o640)
            self._written = report

    def _read(self) -> None:
        order = self._journal.spool.read_order(self._journal.job_id)
        self._pinned_because = self._journal.pinned_because() or TOO_MUCH * self._redirects.is_too_much()
        self._order = order if order and order.run == self._journal.run else None

    def _await_mps(self) -> None:
        while not self._under_mps and not self._closing.wait(_MPS_POLL_S):
            self._under_mps = bool(self._report and self._report.rate and sharing.own_clients())

    def _sample_memory(self) -> None:
        while not self._closing.wait(_MEMORY_POLL_S):
            from slurm_miso.nvidia.driver import used_mib  # not at the start, which every restart waits for

            self._used_mib = max(self._used_mib, used_mib(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or 0)
