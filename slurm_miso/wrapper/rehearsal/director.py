"""Plays the daemon for one start of the program: asks it to save when the time has come, and notes how it ended."""

import math
import signal
import time
from dataclasses import dataclass

from slurm_miso.model.messages import Instruction, Phase, Report, Verb
from slurm_miso.wrapper.program import processes
from slurm_miso.wrapper.program.program import Program
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.supervisor import Supervisor

_KILL_AFTER_S = 5.0
_CLOCK_REALTIME_COARSE = 5  # the clock that gives files their times


@dataclass
class StartResult:
    problem: str = ""
    saved: bool = False
    saved_from_ns: int = 0  # files that are at least this new were written by the save
    first_batch: int | None = None  # None if the program reports no batches
    batches: int = 0  # over all starts of the run
    last_batch_of_loop: int | None = None
    uses_job: bool = False  # it can be stopped at an exact batch
    counts_from_zero: bool = False  # it has resumed, and counts only the batches of this start
    save_s: float | None = None
    startup_s: float | None = None
    worked_s: float = 0.0
    batches_per_s: float | None = None
    output: bytes = b""
    has_failed: bool = False  # it ended by itself, with an error
    refused_write: str = ""


@dataclass(frozen=True)
class StartPlan:
    """Times count from the program's first batch."""

    timeout_s: float  # for starting, and for saving
    save_after_s: float = math.inf
    may_finish_within_s: float = 0.0  # until then, only a program that is known to need longer is asked to save
    save_at: int | None = None  # in the program's own count
    give_up_after_s: float = math.inf
    resumes: StartResult | None = None
    expects_count_from_zero: bool = False


class Director:
    """The supervisor's `Link`."""

    def __init__(self, spec: Spec, plan: StartPlan) -> None:
        self.result = StartResult()
        self._spec, self._plan = spec, plan
        self._run = int(plan.resumes is not None)
        self._instruction: Instruction | None = None
        self._began_s = time.monotonic()
        self._working_since_s: float | None = None
        self._asked_s: float | None = None
        self._stopped_s: float | None = None
        self._supervisor: Supervisor | None = None

    def direct(self) -> StartResult:
        first = Report(self._run, 0, batches=self._plan.resumes.batches if self._plan.resumes else 0)
        self._supervisor = Supervisor(self._spec, self, first)
        self._supervisor.run()
        return self.result

    def instruction(self) -> Instruction | None:
        return self._instruction

    def pinned_because(self) -> str:
        return ""

    def used_mib(self) -> int:
        return 0

    def say(self, text: str) -> None:
        """The findings report all that matters."""

    def park(self, report: Report) -> None:
        raise AssertionError("a rehearsal never asks for a requeue")

    def requeue(self) -> None:
        raise AssertionError("a rehearsal never asks for a requeue")

    def publish(self, report: Report) -> None:
        if not self._supervisor:
            return
        if self._stopped_s is None:
            program = self._supervisor.program
            self._note(report, program)
            self.result.problem = self._problem(report, program)
            self.result.has_failed = bool(self.result.problem and program.status and not self.result.saved)
            if self.result.problem or report.phase not in (Phase.RUNNING, Phase.SAVING):
                self._stopped_s = time.monotonic()
                processes.signal_family(signal.SIGTERM)
            elif self._asked_s is None and self._should_save(report):
                self._asked_s = time.monotonic()
                self._instruction = Instruction(self._run, 1, Verb.SAVE, "", 2 * self._plan.timeout_s)
        elif time.monotonic() > self._stopped_s + _KILL_AFTER_S:
            processes.signal_family(signal.SIGKILL)
        if self._stopped_s is not None and report.phase in (Phase.SAVED, Phase.OUT_OF_MEMORY):
            self._instruction = Instruction(self._run, 2, Verb.STOP, "")

    def _note(self, report: Report, program: Program) -> None:
        result, meter, earlier = self.result, program.meter, self._plan.resumes
        reports_batches = meter.first is not None or self._spec.progress
        if self._working_since_s is None and report.can_save and (meter.is_working or not reports_batches):
            self._working_since_s = time.monotonic()
        if self._working_since_s is not None:
            result.worked_s = time.monotonic() - self._working_since_s
        if self._asked_s is None and program.status is None and meter.latest < (self._plan.save_at or math.inf):
            result.saved_from_ns = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
        result.saved, result.save_s, result.startup_s = report.phase is Phase.SAVED, report.save_s, program.startup_s
        result.first_batch, result.batches, result.batches_per_s = meter.first, report.batches, report.rate
        result.last_batch_of_loop = program.stop
        result.uses_job = meter.first is not None and not self._spec.signal
        if earlier and program.counts_from_zero:
            result.counts_from_zero = program.stop is None or program.stop != earlier.last_batch_of_loop

    def _should_save(self, report: Report) -> bool:
        worked_s, plan = self.result.worked_s, self._plan
        if self._working_since_s is None or worked_s < plan.save_after_s:
            return False
        remaining_s = (report.total - report.batches) / report.rate if report.total and report.rate else 0.0
        return worked_s + remaining_s >= plan.may_finish_within_s

    def _problem(self, report: Report, program: Program) -> str:
        plan, is_over = self._plan, report.phase not in (Phase.RUNNING, Phase.SAVING)
        if self._supervisor and self._supervisor.stopped_because:
            return f"it saved, but was stopped when it resumed: {self._supervisor.stopped_because.rstrip('.')}."
        if plan.resumes and (is_over or program.meter.is_working) and (slip := self._resume_problem(plan.resumes)):
            return slip
        if report.pinned_because:
            return f"it would be pinned, since {report.pinned_because.rstrip('.')}."
        if is_over:
            return self._ending_problem(report, program)
        if self._asked_s is not None and time.monotonic() > self._asked_s + plan.timeout_s:
            return f"it did not save within {plan.timeout_s:g} s. It must look for the request between batches."
        if self._working_since_s is None and time.monotonic() > self._began_s + plan.timeout_s:
            if plan.resumes:
                return f"it saved, but had not resumed after {plan.timeout_s:g} s."
            return f"after {plan.timeout_s:g} s, {self._why_not_working(program)} If it is just slow, raise --timeout."
        if self.result.worked_s > plan.give_up_after_s:
            return f"after {plan.give_up_after_s:.0f} s it had still not come as far as the undisturbed run."
        return ""

    def _resume_problem(self, earlier: StartResult) -> str:
        saved_at, resumed_at = earlier.batches, self.result.first_batch
        if resumed_at is None or earlier.first_batch is None:
            return ""
        if self.result.counts_from_zero:
            is_misplanned = self._plan.save_at is not None and not self._plan.expects_count_from_zero
            return "it counts from 0 in each start." if is_misplanned else ""
        if resumed_at <= earlier.first_batch < saved_at:
            return f"it saved at batch {saved_at}, but began again at {resumed_at}: it must resume."
        if resumed_at < saved_at or (resumed_at > saved_at and not self._spec.progress):
            slip = "repeats" if resumed_at < saved_at else "skips"
            return f"it saved after {saved_at} batches and resumed after {resumed_at}, so it {slip} work."
        return ""

    def _ending_problem(self, report: Report, program: Program) -> str:
        if report.phase is Phase.SAVED:
            if program.status == 0 and not self._spec.signal:
                return "it saved, but caught the SystemExit that ends it, and ran on as though training were over."
            return ""
        if report.phase is Phase.OUT_OF_MEMORY:
            return "it ran out of GPU memory."
        if self._asked_s is not None and (program.status or not self._plan.may_finish_within_s):
            return self._why_not_saved(program)
        if program.status and self._plan.resumes:
            return f"it saved, but then failed with status {program.status} after it was started again."
        if program.status:
            return f"it failed with status {program.status} before it could be interrupted."
        if not program.has_declared_a_save and not self._plan.resumes:
            return f"it finished, and {self._why_not_working(program)}"
        return ""

    def _why_not_working(self, program: Program) -> str:
        if self._spec.progress and program.meter.first is None:
            return (
                "no line of its output had matched --progress. Is its first group the number, and is the line flushed?"
            )
        if program.has_declared_a_save:
            return "it had not finished a batch."
        if self._spec.signal:
            return f"it had installed no handler for {signal.Signals(self._spec.signal).name}, which would kill it."
        return "it had declared no way to save. Use job.steps(..., save=...), an adapter, or --signal."

    def _why_not_saved(self, program: Program) -> str:
        if not self._spec.signal:
            return f"it ended with status {program.status} and without saving. Give it more steps, or lower --after."
        if program.status == self._spec.saved_exit:
            return f"it exited as promised, but had not written {self._spec.saved_file}. Check --saved-file."
        return (
            f"on the signal it ended with status {program.status}, not {self._spec.saved_exit}. "
            "If that is how it says that it has saved, give that status as --saved-exit."
        )
