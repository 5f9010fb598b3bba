"""`slurm-miso rehearse`: plays the daemon for one program, with the real wrapper and no cluster."""

import os
import signal
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from slurm_miso.model.messages import Order, Phase, Report, Verb
from slurm_miso.runner import processes
from slurm_miso.runner.link import say
from slurm_miso.runner.program import Program
from slurm_miso.runner.spec import Spec
from slurm_miso.runner.supervisor import PASSED_ON, Supervisor

_KILL_AFTER_S = 5.0


@dataclass
class Findings:
    saved: bool = False
    saved_at: int | None = None
    resumed_at: int | None = None
    save_s: float | None = None
    startup_s: float | None = None
    restart_cost_s: float | None = None
    batches_per_s: float | None = None
    problem: str = ""
    notes: list[str] = field(default_factory=list)


class _Director:
    """Asks for a save, lets the program resume, watches it work, and stops it."""

    def __init__(self, spec: Spec, work_s: float, limit_s: float) -> None:
        self.findings = Findings()
        self.supervisor: Supervisor | None = None
        self._spec, self._work_s, self._limit_s = spec, work_s, limit_s
        self._order: Order | None = None
        self._first: Program | None = None
        self._step: Callable[[Report, Program], None] = self._await_work
        self._since_s = time.monotonic()
        self._ready_s: float | None = None

    def order(self) -> Order | None:
        return self._order

    def publish(self, report: Report) -> None:
        if self.supervisor:
            self._step(report, self.supervisor.program)

    def pinned_because(self) -> str:
        return ""

    def used_mib(self) -> int:
        return 0

    def say(self, text: str) -> None:
        """The findings say it all."""

    def park(self, report: Report) -> None:
        raise AssertionError("a rehearsal never says go")

    def requeue(self) -> None:
        raise AssertionError("a rehearsal never says go")

    def _next(self, step: Callable[[Report, Program], None]) -> None:
        self._step, self._since_s, self._ready_s = step, time.monotonic(), None

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self._since_s + self._limit_s

    def _has_worked(self, report: Report, program: Program) -> bool:
        counts = program.meter.first is not None or self._spec.progress
        if self._ready_s is None and report.can_save and (program.meter.is_working or not counts):
            self._ready_s = time.monotonic()
        return self._ready_s is not None and time.monotonic() >= self._ready_s + self._work_s

    def _await_work(self, report: Report, program: Program) -> None:
        if report.pinned_because:
            self._stop(f"it would be pinned, since {report.pinned_because}.")
        elif report.phase is not Phase.RUNNING:
            self._stop(self._why_over(report, program))
        elif self._has_worked(report, program):
            say("rehearsal: asking the program to save")
            self._first, self._order = program, Order(0, 1, Verb.SAVE, "", 2 * self._limit_s)
            self._next(self._await_save)
        elif self._is_late:
            self._stop(
                f"after {self._limit_s:g} s, {self._why_not_ready(program)} If it is just slow, raise --timeout."
            )

    def _why_over(self, report: Report, program: Program) -> str:
        if report.phase is Phase.OUT_OF_MEMORY:
            return "it ran out of GPU memory before it could be interrupted."
        if program.status:
            return f"it failed with status {program.status} before it could be interrupted."
        if program.has_declared_a_save:
            return "it finished before it could be interrupted. Give it more steps, or lower --after."
        return f"it finished, and {self._why_not_ready(program)}"

    def _why_not_ready(self, program: Program) -> str:
        if self._spec.progress and program.meter.first is None:
            return (
                "no line of its output had matched --progress. Is its first group the number, and is the line flushed?"
            )
        if program.has_declared_a_save:
            return "it had not finished a batch."
        if self._spec.signal:
            return f"it had installed no handler for {signal.Signals(self._spec.signal).name}, which would kill it."
        return "it had declared no way to save. Use job.steps(..., save=...), an adapter, or --signal."

    def _await_save(self, report: Report, program: Program) -> None:
        if report.phase is Phase.SAVED and program.status == 0 and not self._spec.signal:
            self._stop("it saved, but caught the SystemExit that ends it, and ran on as though training were over.")
        elif report.phase is Phase.SAVED:
            self.findings.saved, self.findings.save_s, self.findings.batches_per_s = True, report.save_s, report.rate
            self.findings.saved_at = report.batches if program.meter.first is not None else None
            say("rehearsal: it has saved; starting it again")
            self._order = Order(0, 1, Verb.STAY, "")
            self._next(self._await_resume)
        elif report.pinned_because:
            self._stop(f"{report.pinned_because}. See its output above.")
        elif report.phase in (Phase.ENDED, Phase.OUT_OF_MEMORY):
            self._stop(self._why_unconfirmed(program))
        elif self._is_late:
            self._stop(f"it did not save within {self._limit_s:g} s. It must look for the request between batches.")

    def _why_unconfirmed(self, program: Program) -> str:
        if not self._spec.signal:
            return f"it ended with status {program.status} and without saving. Give it more steps, or lower --after."
        if program.status == self._spec.saved_exit:
            return f"it exited as promised, but had not written {self._spec.saved_file}. Check --saved-file."
        return (
            f"on the signal it ended with status {program.status}, not {self._spec.saved_exit}. "
            "If that is how it says that it has saved, give that status as --saved-exit."
        )

    def _await_resume(self, report: Report, program: Program) -> None:
        if program is self._first:
            return
        over = report.phase is not Phase.RUNNING
        if over and program.status:
            self._stop(f"it saved, but then failed with status {program.status} as it resumed.")
        elif over or self._has_worked(report, program):
            self._stop(self._judge_resume(program))
        elif self._is_late:
            self._stop(f"it saved, but had not resumed after {self._limit_s:g} s.")

    def _judge_resume(self, program: Program) -> str:
        found, first = self.findings, self._first
        assert first
        found.startup_s, found.resumed_at = program.startup_s, program.meter.first
        found.restart_cost_s = (found.save_s or 0.0) + (found.startup_s or 0.0)
        if found.resumed_at is None or found.saved_at is None or first.meter.first is None:
            found.notes.append("It reports no batches, so where it resumed is unknown. --progress would show that.")
        elif program.counts_from_zero and (program.stop is None or program.stop != first.stop):
            found.resumed_at = None
            found.notes.append("It counts from 0 in each run, so where it resumed is unknown. Give job.steps done=.")
        elif found.resumed_at <= first.meter.first < found.saved_at:
            return f"it saved at batch {found.saved_at}, but began again at {found.resumed_at}: it must resume."
        elif found.resumed_at != found.saved_at and (not self._spec.progress or found.resumed_at < found.saved_at):
            slip = "repeats" if found.resumed_at < found.saved_at else "skips"
            return f"it saved after {found.saved_at} batches and resumed after {found.resumed_at}, so it {slip} work."
        return ""

    def _stop(self, problem: str) -> None:
        self.findings.problem = problem
        self._next(self._await_end)
        assert self.supervisor
        self._order = Order(0, 2, Verb.STOP, "")
        processes.signal_family(signal.SIGTERM)

    def _await_end(self, report: Report, program: Program) -> None:
        if time.monotonic() > self._since_s + _KILL_AFTER_S:
            processes.signal_family(signal.SIGKILL)


def rehearse(spec: Spec, *, work_s: float, limit_s: float) -> Findings:
    with tempfile.TemporaryDirectory(prefix="slurm-miso-rehearsal-") as checkpoints:
        os.environ |= {"SLURM_MISO_RUN_ID": f"rehearsal-{os.getpid()}", "SLURM_MISO_CHECKPOINTS": checkpoints}
        signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        director = _Director(spec, work_s, limit_s)
        director.supervisor = Supervisor(spec, director, Report(0, 0))
        director.supervisor.run()
    if not director.findings.problem and director.findings.restart_cost_s is None:
        director.findings.problem = "the rehearsal was interrupted."
    return director.findings


def as_lines(found: Findings) -> list[str]:
    if found.problem:
        return [f"Not ready to be resized: {found.problem}"]
    lines = ["Ready to be resized."]
    lines.append(f"  It saved{f' at batch {found.saved_at}' if found.saved_at else ''}, in {found.save_s or 0:.1f} s.")
    if found.resumed_at is not None:
        lines.append(f"  It resumed at batch {found.resumed_at}, and worked again after {found.startup_s or 0:.1f} s.")
    lines.append(f"  A restart costs {found.restart_cost_s:.1f} s, and a few more for Slurm's requeue.")
    return lines + [f"  {note}" for note in found.notes]
