"""Runs the program, and carries out what `protocol` decides. Other threads only hand calls to the main one."""

import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from slurm_miso.job import SAVED_EXIT
from slurm_miso.model.messages import WAITING, Order, Phase, Report, Verb
from slurm_miso.runner import processes, protocol, sharing
from slurm_miso.runner.program import Program
from slurm_miso.runner.protocol import Effect, Exit, State, Step
from slurm_miso.runner.spec import Spec

PASSED_ON = {signal.Signals[f"SIG{name}"] for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")}
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_TICK_S = 0.1
_REPORT_S = 0.25


class Link(Protocol):
    """The wrapper's way to the daemon. No call may block."""

    def publish(self, report: Report) -> None: ...
    def order(self) -> Order | None: ...
    def pinned_because(self) -> str: ...
    def used_mib(self) -> int: ...
    def say(self, text: str) -> None: ...
    def park(self, report: Report) -> None: ...
    def requeue(self) -> None: ...


class Supervisor:
    """The signals of `PASSED_ON` must be blocked before any thread starts."""

    def __init__(self, spec: Spec, link: Link, first: Report) -> None:
        """`first` carries over the run, the batches done, and the orders that an earlier stage has seen."""
        self._spec, self._link, self.report = spec, link, first
        self._state = State(move=first.move, answered=first.answered, taken=max(first.move, first.answered))
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._earlier_batches = first.batches
        self._asked_s: float | None = None
        self._reported_s = 0.0
        self._order: Order | None = None
        self._reached_program: int | None = None
        self._ending_signal: int | None = None
        self.exit: Exit | None = None
        self._status: int | None = None
        self.program = Program(spec, self._calls.put, self._on_exit)

    def run(self) -> int:
        """The status to end with; negative for a signal."""
        threading.Thread(target=self._await_signals, daemon=True).start()
        while self._status is None:
            with suppress(queue.Empty):
                self._calls.get(timeout=_TICK_S)()
            if self._status is None:
                self._tick()
        return self._status

    def _can_save(self) -> bool:
        return not self._ending_signal and not self._link.pinned_because() and self.program.can_save()

    def _tick(self) -> None:
        now_s, can_save = time.monotonic(), self._can_save()
        if order := self._link.order():
            before, self._order = self._state, order
            if order.verb is Verb.GO and self._link.pinned_because():
                order = replace(order, verb=Verb.STAY)
            self._take(protocol.on_order(self._state, order, can_save=can_save, now_s=now_s))
            if self._state.answered == before.answered:
                self._order = None
        if self.program.pinned_because:
            self._take(protocol.on_cannot_save(self._state))
        # A pinned job is still to save when its owner signals it.
        self._take(protocol.on_tick(self._state, can_save=self.program.can_save(), now_s=now_s))
        if now_s > self._reported_s + _REPORT_S:
            self._publish()

    def _take(self, step: Step) -> None:
        before, (self._state, effect) = self._state, step
        why = self._order.reason if self._order else "the daemon did not answer in time"
        match effect:
            case Effect.ASK:
                self._asked_s = time.monotonic()
                self.program.ask_to_save(has_had=self._reached_program)
            case Effect.CANCEL:
                self.program.cancel_save()
            case Effect.RESTART:
                self._restart(why if before.phase is Phase.SAVED else "it saved after its move was called off")
            case Effect.PARK:
                self._link.say(why if self.exit is Exit.OUT_OF_MEMORY else self._saved_line(why))
                self._link.park(self.report)
            case Effect.REQUEUE:
                self._link.requeue()
            case Effect.FINISH:
                self._finish(why if before.phase in WAITING else "")
        if self._state != before:
            self._publish()

    def _saved_line(self, why: str) -> str:
        at = f"at batch {self.report.batches}" if self.report.batches else "now"
        return why if why.startswith("saved") else f"saved {at}, {why}"

    def _restart(self, why: str) -> None:
        self._link.say(f"resuming on the same slice: {why}")
        self._earlier_batches, self.exit, self._reached_program = self.report.batches, None, None
        self.program = Program(self._spec, self._calls.put, self._on_exit)

    def _finish(self, why: str) -> None:
        if why:
            lack = "a GPU error under MPS" if sharing.is_shared() else "out of GPU memory"
            self._link.say(why if self.exit is Exit.SAVED or self._order else f"{lack}, and {why}")
        elif self.program.broke_its_promise:
            self._link.say(f"asked to save, the program ended with status {self.program.status} and no checkpoint")
        self._status = SAVED_EXIT if self.exit is Exit.SAVED else self.program.status

    def _on_exit(self) -> None:
        self.exit = self.program.how_it_ended()
        if self._earlier_batches and self.program.was_warned_too_early:
            self.exit = Exit.SAVED  # its last checkpoint holds all that it has done
        if self.exit is Exit.SAVED and self._asked_s:
            self.report = replace(self.report, save_s=time.monotonic() - self._asked_s)
        self._asked_s = self._order = None
        self._publish()
        how = Exit.OTHER if self._ending_signal else self.exit
        self._take(protocol.on_exit(self._state, how, now_s=time.monotonic()))

    def _await_signals(self) -> None:
        while True:
            received = signal.sigwaitinfo(PASSED_ON)
            reached_program = received.si_pid == 0 or processes.is_whole_job_signal(received.si_pid)
            self._calls.put(lambda n=received.si_signo, r=reached_program: self._on_signal(n, r))  # type: ignore[misc]

    def _on_signal(self, number: int, reached_program: bool) -> None:
        if self.exit:
            if number in _ENDING:
                self._status = -number
            return
        is_ours = number == signal.SIGUSR1 and (
            self.program.can_save() or not processes.catches(self.program.pid, number)
        )
        if is_ours:
            self._reached_program = number if reached_program else None
            self._state = protocol.on_interrupt(self._state)
            return
        if number == signal.SIGTERM or (number in _ENDING and not processes.catches(self.program.pid, number)):
            self._ending_signal = number
        if not reached_program:
            if sharing.is_shared() and number in _ENDING and not processes.catches(self.program.pid, number):
                sharing.disconnect()
            self.program.pass_on(number)

    def _publish(self) -> None:
        program, state, before = self.program, self._state, self.report
        offset = self._earlier_batches if program.counts_from_zero else 0
        rate, rate_s = program.meter.rate()
        self._reported_s = time.monotonic()
        self.report = replace(
            before,
            sequence=before.sequence + 1,
            phase=state.phase,
            move=state.move,
            answered=state.answered,
            can_save=self._can_save(),
            pinned_because=self._link.pinned_because() or program.pinned_because,
            batches=before.batches if program.meter.first is None else offset + program.meter.latest,
            total=program.total
            or (program.stop and offset + program.stop)
            or (None if program.meter.first is not None else before.total),
            rate=min(rate, 1e9) if rate else before.rate,
            rate_s=rate_s if rate else before.rate_s,
            startup_s=program.startup_s or before.startup_s,
            peak_mib=program.peak_mib or self._link.used_mib() or before.peak_mib,
            peak_is_exact=bool(program.peak_mib) or (before.peak_is_exact and not self._link.used_mib()),
        )
        if self.report.pinned_because and not before.pinned_because:
            self._link.say(f"the job will not be resized: {self.report.pinned_because}")
        self._link.publish(self.report)
