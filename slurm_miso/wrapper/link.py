"""The wrapper's reads and writes of the spool, in a thread of their own, so that a slow spool never delays it."""

import os
import random
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import WAITING, Instruction, Phase, Report, Verb
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.spool.layout import INSTRUCTION_NAME, REPORT_NAME, Spool
from slurm_miso.wrapper.journal import Stint
from slurm_miso.wrapper.log import say as say
from slurm_miso.wrapper.pins import Pins
from slurm_miso.wrapper.program import processes, sharing

_WAITING_POLL_S = 0.05
_MPS_POLL_S = 1.0
_FIRST_MEMORY_POLL_S, _SLOWEST_MEMORY_POLL_S = 2.0, 60.0
_FLUSH_S = 5.0


def _waits(report: Report | None) -> bool:
    return report is not None and report.phase in WAITING


class SpoolLink:
    def __init__(self, spool: Spool, pins: Pins, marks: Mapping[str, str]) -> None:
        """`marks` are the variables by which the job's processes are recognized."""
        self._spool, self._pins, self._marks = spool, pins, marks
        self._journal, self._redirects = pins.journal, pins.redirects
        self._poll_s = float(os.environ.get("SLURM_MISO_POLL_S", "1"))
        self._began_s = time.monotonic()
        self._report: Report | None = None
        self._written: Report | None = None
        self._stint: Stint | None = None
        self._instruction: Instruction | None = None
        self._pinned_because = pins.reason()
        self._used_mib = 0
        self._warned = self._under_mps = False
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._exchange, daemon=True)
        self._thread.start()
        threading.Thread(target=self._sample_memory, daemon=True).start()
        if sharing.is_shared():
            threading.Thread(target=self._await_mps, daemon=True).start()

    def publish(self, report: Report) -> None:
        before, self._report = self._report, replace(report, under_mps=self._under_mps, reads_own_directory=True)
        if not before or (before.phase, before.move, before.can_save) != (report.phase, report.move, report.can_save):
            self._wake.set()

    def instruction(self) -> Instruction | None:
        return self._instruction

    def pinned_because(self) -> str:
        return self._pinned_because

    def used_mib(self) -> int:
        return self._used_mib

    def say(self, text: str) -> None:
        say(text)

    def park(self, report: Report) -> None:
        if self._instruction and self._instruction.verb is Verb.GO:
            processes.end_callers_at_requeue(self._marks, self.requeue)
        self._stint = self.stint(report)

    def stint(self, report: Report) -> Stint:
        return Stint(
            stage=report.stage,
            profile=os.environ.get("SLURM_MISO_PROFILE", "?"),
            memory_mib=int(os.environ.get("SLURM_MISO_MEMORY_MIB", "0")),
            seconds=time.monotonic() - self._began_s,
            batches=report.batches,
            rate=report.rate,
            peak_mib=report.peak_mib,
            peak_is_exact=report.peak_is_exact,
        )

    def requeue(self) -> None:
        say("the daemon has not requeued the job, so the wrapper asks Slurm to requeue it")
        try:
            OwnJobClient().requeue(self._journal.job_id)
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
                self._attempt(self._await_notices_read)
                return
            self._attempt(self._read)
            self._wake.wait(_WAITING_POLL_S if _waits(self._written) else self._poll_s)

    def _attempt(self, call: Callable[[], None]) -> None:
        try:
            call()
        except (OSError, MisoError) as error:
            if not self._warned:
                self._warned = True
                say(f"trouble with the spool: {error}. The program keeps running, but the job may not be resized.")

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
        instruction = read_message(self._journal.directory / INSTRUCTION_NAME, Instruction, max_bytes=4096)
        self._pinned_because = self._pins.reason()
        is_ours = instruction and (instruction.run, instruction.since) == (self._journal.run, self._journal.since)
        self._instruction = instruction if is_ours else None

    def _await_notices_read(self) -> None:
        """The daemon reads only running jobs' reports, so the notices of a very short run could miss `explain`."""
        report = self._written
        while report and report.notices and report.phase is Phase.ENDED:
            story = self._spool.views.read_event_log(self._journal.job_id)
            if not story or any(event.text.endswith(report.notices[-1]) for event in story.events):
                return
            time.sleep(_WAITING_POLL_S)  # until `close` stops waiting

    def _await_mps(self) -> None:
        while not self._under_mps and not self._closing.wait(_MPS_POLL_S):
            self._under_mps = bool(self._report and self._report.rate and sharing.own_clients())

    def _sample_memory(self) -> None:
        """Each sample opens the driver, which is slow when many do it at once, and which delays the node's hooks.

        Frameworks keep the memory that they have once taken, so samples become rare while the figure is steady.
        """
        wait_s = _FIRST_MEMORY_POLL_S
        while not self._closing.wait(wait_s * random.uniform(0.75, 1.0)):  # jobs that start together drift apart
            if self._report and self._report.peak_is_exact:
                continue  # the program reports its own peak
            from slurm_miso.nvidia.driver import used_mib  # imported late, because every restart waits for imports

            sampled_mib = used_mib(os.environ.get("CUDA_VISIBLE_DEVICES", "")) or 0
            is_growing = sampled_mib > self._used_mib
            wait_s = _FIRST_MEMORY_POLL_S if is_growing else min(1.5 * wait_s, _SLOWEST_MEMORY_POLL_S)
            self._used_mib = max(self._used_mib, sampled_mib)
