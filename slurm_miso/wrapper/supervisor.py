"""Runs the program, and carries out what `protocol` decides. Other threads only hand calls to the main one."""

import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from slurm_miso.job import SAVED_EXIT
from slurm_miso.job._requests import path_of
from slurm_miso.model.messages import WAITING, Instruction, Phase, Report, Verb
from slurm_miso.wrapper import protocol, reports
from slurm_miso.wrapper.continuity.continuity import Continuity
from slurm_miso.wrapper.continuity.file_requests import answer_about_file
from slurm_miso.wrapper.outlasting.keeper import Due, Keeper
from slurm_miso.wrapper.preemption import PreemptionWatch
from slurm_miso.wrapper.program import processes, sharing
from slurm_miso.wrapper.program.channel import Member, ProgramRequest
from slurm_miso.wrapper.program.program import Program
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.protocol import Effect, Exit, Step, WrapperState

PASSED_ON = {signal.Signals[f"SIG{name}"] for name in ("TERM", "INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU")}
_ENDING = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_WARNINGS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}  # with which Slurm may begin the grace time
_TICK_S = 0.1
_REPORT_S = 0.25
_PREEMPTED = "Slurm is preempting it"
_OUT_OF_TIME = "its time limit is near"
_NO_WAY_TO_SAVE = (
    "its program has declared no way to save (Lightning and the Trainer need nothing; "
    "otherwise use slurm_miso.job.torch.epochs, job.items, job.steps, or `slurm-miso run --signal`)"
)
_PATIENCE_S = 300.0  # for a program to declare its save
_WORTH_A_NOTICE_S = 10.0  # the wrapper waits for the daemon to read a notice, which a short command should not


class Link(Protocol):
    """How the wrapper talks to the daemon. No call may block."""

    def publish(self, report: Report) -> None: ...
    def instruction(self) -> Instruction | None: ...
    def pinned_because(self) -> str: ...
    def used_mib(self) -> int: ...
    def say(self, text: str) -> None: ...
    def park(self, report: Report) -> None: ...
    def requeue(self) -> None: ...


def _why_left_alone(state: WrapperState) -> str:
    if state.preempted:
        return _PREEMPTED
    return _OUT_OF_TIME if state.out_of_time else ""


def _why_restarted(before: WrapperState, daemons_reason: str) -> str:
    if before.phase is Phase.SAVED:
        return daemons_reason
    if before.phase is Phase.OUT_OF_TIME:
        return "Slurm has given the job more time"
    return "it has saved for --save-every" if before.phase is Phase.SAVING else "it saved after its move was called off"


class Supervisor:
    """The signals of `PASSED_ON` must be blocked before any thread starts."""

    def __init__(
        self,
        spec: Spec,
        link: Link,
        first: Report,
        *,
        continuity: Continuity | None = None,
        keeper: Keeper | None = None,
        preemption: PreemptionWatch | None = None,
        has_slice: bool = True,
    ) -> None:
        """`first` carries over the run, the batches done, and the instructions that an earlier stage has seen."""
        self._continuity, self._preemption, self._has_slice = continuity, preemption, has_slice
        self._keeper, self._cannot = keeper, "be resized" if has_slice else "be saved"
        self._decisive_file = ""  # of the checkpoint that an adapter is writing
        self._is_cut_short = False  # we have ended the program at the time limit, and its last checkpoint must do
        self._failed_save = ""  # why an adapter's last save failed. It is not resized until one succeeds.
        self._stalled_s = first.stalled_s or 0.0  # in the stalls that are over
        self._restarting_since_s: float | None = None
        self._checked_move = 0
        self._said_pins: set[str] = set()
        self._spec, self._link, self.report = spec, link, first
        self._state = WrapperState(move=first.move, answered=first.answered, taken=max(first.move, first.answered))
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._earlier_batches = first.batches
        self._asked_s: float | None = None
        self._reported_s = 0.0
        self._instruction: Instruction | None = None
        self._reached_program: int | None = None
        self.ending_signal: int | None = None
        self.exit: Exit | None = None
        self._status: int | None = None
        self._stopped_because = self._no_restart_because = ""
        self._began_s = time.monotonic()
        if keeper and continuity:
            keeper.before_first_start(goes_back=bool(continuity.adapters_folder))
        self.program = self._start_program()

    def _start_program(self) -> Program:
        variables = {"SLURM_MISO_HAS_SAVED": "1" if self.report.run else ""}
        variables |= self._continuity.before_start() if self._continuity else {}
        if self._keeper and self._continuity:
            self._keeper.before_start(self._continuity.adapters_folder)
        variables |= {"SLURM_MISO_GRACE": "1"} if self._preemption else {}
        # A start that is refused ends as any other does, with its last report and its receipt.
        spec = replace(self._spec, command=("/bin/sh", "-c", "exit 1")) if self.stopped_because else self._spec
        return Program(spec, self._calls.put, self._on_exit, variables=variables, on_request=self._on_request)

    @property
    def stopped_because(self) -> str:
        """Why a resumed run may not go on: it is not the continuation of the first."""
        return (self._continuity.stopped_because if self._continuity else "") or self._stopped_because

    def run(self) -> int:
        """Returns the wrapper's exit status, which is negative for a signal."""
        threading.Thread(target=self._await_signals, daemon=True).start()
        while self._status is None:
            with suppress(queue.Empty):
                self._calls.get(timeout=_TICK_S)()
            if self._status is None:
                self._tick()
        return self._status

    def _can_save(self) -> bool:
        return not self.ending_signal and not self._pinned_because() and self.program.can_save()

    def _can_move(self) -> bool:
        return self._can_save() and not self._failed_save

    def _never_restarted_because(self) -> str:
        return self._link.pinned_because() or self.program.pinned_because or self._no_restart_because

    def _pinned_because(self) -> str:
        return self._never_restarted_because() or (self._continuity.pinned_because if self._continuity else "")

    def _can_go_back(self) -> bool:
        """An adapter that can no longer save may still have a good checkpoint, should our slice prove too small."""
        if not self._continuity or self._continuity.pinned_because or self._link.pinned_because():
            return False
        return self.program.sees_failed_allocations and self._continuity.has_saved and not self._no_restart_because

    def _tick(self) -> None:
        now_s = time.monotonic()
        self._follow_program(now_s)
        if instruction := self._link.instruction():
            self._obey(instruction, now_s)
        if self.program.pinned_because or (self._pinned_because() and not self._state.interrupted):
            self._take(protocol.on_cannot_save(self._state))
        if self._keeper and not self._state.preempted and not self.ending_signal:
            self._save_when_due(self._keeper)
        # A pinned job saves when its owner signals it. If it is preempted, it is requeued as it would be without us.
        may_save = self.program.can_save() and not (self._state.preempted and self._pinned_because())
        self._take(protocol.on_tick(self._state, can_save=may_save, now_s=now_s))
        limit_s = self._keeper.limit_s if self._keeper else None
        if now_s > self._began_s + min(_PATIENCE_S, limit_s / 2 if limit_s else _PATIENCE_S):
            self._tell_if_it_cannot_save()
        if now_s > self._reported_s + _REPORT_S:
            self._publish()

    def _save_when_due(self, keeper: Keeper) -> None:
        program, state = self.program, self._state
        if state.out_of_time and keeper.has_more_time() and not self._is_cut_short:
            self._take(protocol.on_more_time(state))
        elif self.exit is None and not self._is_cut_short and keeper.is_last_call() and self._may_cut_short(keeper):
            self._is_cut_short = True
            self._take(protocol.on_time_up(state))
            program.end()
        elif not state.out_of_time and state.phase in (Phase.RUNNING, Phase.SAVING, Phase.SAVED) and self._can_save():
            due = keeper.due(program)
            if due is Due.STOP or (due is not Due.NOTHING and state.phase is Phase.RUNNING and not state.interrupted):
                self._begin_save(keeper, due)
        if self.exit is None and not self._is_cut_short and keeper.is_last_call() and self._can_save():
            keeper.tell_of_missed_save()

    def _begin_save(self, keeper: Keeper, due: Due) -> None:
        if due is not Due.CHECKPOINT:  # an adapter asks for this check when it has reached its place
            self._check_before_save()
        if not self._can_save():
            return
        keeper.note_asked(due, self.program)
        if due is Due.CHECKPOINT:
            self.program.ask_for_checkpoint()
        else:
            self._take(protocol.on_time_up(self._state) if due is Due.STOP else protocol.on_restart_due(self._state))

    def _may_cut_short(self, keeper: Keeper) -> bool:
        """Whether the next period can start from an earlier checkpoint, or with a stage that has only just begun."""
        program, continuity = self.program, self._continuity
        if not continuity or self._pinned_because() or not keeper.has_progressed():
            return False
        is_starting = not program.meter.is_working and time.monotonic() < self._began_s + _PATIENCE_S
        has_checkpoint = program.can_go_back and continuity.has_saved
        if not (has_checkpoint or is_starting):
            return False
        self._no_restart_because = continuity.obstacle_to_restart(program)
        return not self._no_restart_because

    def _follow_program(self, now_s: float) -> None:
        program = self.program
        if self._continuity:
            self._continuity.observe(program)
            if self._continuity.stopped_because and program.status is None:
                program.end()
        if self._preemption and self._preemption.has_begun:
            if not self._state.preempted:
                self._check_before_save()
            self._take(protocol.on_preempted(self._state))
        is_working = program.meter.is_working or (program.meter.first is None and program.can_save())
        if self._restarting_since_s is not None and is_working:
            self._stalled_s += now_s - self._restarting_since_s
            self._restarting_since_s = None

    def _check_before_save(self) -> None:
        if self._continuity and self.program.can_save() and not self._never_restarted_because():
            self._continuity.check_before_save(self.program)

    def _tell_if_it_cannot_save(self) -> None:
        if self.program.has_declared_a_save or self._pinned_because() or _NO_WAY_TO_SAVE in self._said_pins:
            return
        if self._continuity and self._continuity.has_saved:  # this start has yet to reach its loop
            return
        self._said_pins.add(_NO_WAY_TO_SAVE)
        self._link.say(f"the job cannot {self._cannot}: {_NO_WAY_TO_SAVE}")
        if time.monotonic() > self._began_s + _WORTH_A_NOTICE_S:
            self._add_notice(f"it cannot {self._cannot}: {_NO_WAY_TO_SAVE}")

    def _obey(self, instruction: Instruction, now_s: float) -> None:
        if instruction.verb is Verb.SAVE and instruction.move > self._checked_move:
            self._checked_move = instruction.move
            self._check_before_save()
        before, self._instruction = self._state, instruction
        if instruction.verb is Verb.GO and self._link.pinned_because():
            instruction = replace(instruction, verb=Verb.STAY)
        self._take(protocol.on_instruction(self._state, instruction, can_save=self._can_move(), now_s=now_s))
        if self._state.answered == before.answered:
            self._instruction = None

    def _take(self, step: Step) -> None:
        before, (self._state, effect) = self._state, step
        why = self._instruction.reason if self._instruction else "the daemon did not answer in time"
        match effect:
            case Effect.ASK:
                self._ask_to_save()
            case Effect.CANCEL:
                self.program.cancel_save()
            case Effect.RESTART:
                self._restart(_why_restarted(before, why))
            case Effect.PARK:
                self._link.say(why if self.exit is Exit.OUT_OF_MEMORY else self._saved_line(why))
                self._link.park(self.report)
            case Effect.AWAIT_SLURM:
                self._await_slurm()
            case Effect.AT_LIMIT:
                self._at_limit()
            case Effect.REQUEUE:
                self._link.requeue()
            case Effect.FINISH:
                self._finish(why if before.phase in WAITING else "")
        if self._state != before:
            self._publish()

    def _ask_to_save(self) -> None:
        if self.program.stalled_since_s is None:  # otherwise it may still be busy with an earlier request
            self._asked_s = time.monotonic()
        if self._continuity:
            self._continuity.before_save(self.program)
        self.program.ask_to_save(has_had=self._reached_program, is_preempted=self._state.preempted)

    def _await_slurm(self) -> None:
        if self.exit is Exit.SAVED:
            text = self._saved_line("because Slurm is preempting the job")
        else:
            text = f"Slurm is preempting the job, and the program ended with status {self.program.status}"
        self._link.say(f"{text}. The wrapper now waits for Slurm to requeue or cancel the job.")
        self._add_notice(text)
        self._link.park(self.report)
        if self._preemption:
            self._preemption.on_parked()
        if self._keeper and self.exit is Exit.SAVED:
            self._keeper.keep_output()

    def _at_limit(self) -> None:
        """The script's next line must not run, so the wrapper stays until Slurm requeues the job or ends it."""
        assert self._keeper
        if self._is_cut_short:
            stopped = "the program has not saved in time for its limit, so its unsaved work will be done again"
        else:
            stopped = self._saved_line(f"because {_OUT_OF_TIME}")
            self._link.park(self.report)
        self._add_notice(self._keeper.at_limit(stopped, self._pinned_because()))

    def _add_notice(self, text: str) -> None:
        self.report = reports.with_notice(self.report, text)

    def _saved_line(self, why: str) -> str:
        at = f"at batch {self.report.batches}" if self.report.batches else "now"
        return why if why.startswith("saved") else f"saved {at}, {why}"

    def _restart(self, why: str) -> None:
        self._link.say(f"resuming{' on the same slice' if self._has_slice else ''}: {why}")
        self._earlier_batches, self.exit, self._reached_program = self.report.batches, None, None
        self._restarting_since_s = self._restarting_since_s or self.program.stalled_since_s
        self.program = self._start_program()

    def _finish(self, why: str) -> None:
        if self.stopped_because:
            self._link.say(f"the job is stopped, as it would not end like an undisturbed one: {self.stopped_because}")
            self._add_notice(f"it was stopped after a restart: {self.stopped_because}")
        elif why:
            lack = "a GPU error under MPS" if sharing.is_shared() else "out of GPU memory"
            self._link.say(why if self.exit is Exit.SAVED or self._instruction else f"{lack}, and {why}")
        elif self.program.broke_its_promise:
            self._link.say(f"asked to save, the program ended with status {self.program.status} and no checkpoint")
        elif self.program.status == 0:
            self._tell_if_it_cannot_save()
        if self._continuity and self._keeper and self.exit is not Exit.SAVED and not self.ending_signal:
            self._note_ending(self._continuity, self._keeper)
        self._status = SAVED_EXIT if self.exit is Exit.SAVED else self.program.status

    def _note_ending(self, continuity: Continuity, keeper: Keeper) -> None:
        program = self.program
        if program.status and program.status > 0:
            continuity.after_failure()
        # Lightning exits with 0 on SIGTERM, which in a step may not have reached us.
        elif program.status == 0 and continuity.has_unused_checkpoint(program) and not keeper.is_job_ending():
            continuity.discard_checkpoint()
            keeper.after_finish()

    def _on_exit(self) -> None:
        self.exit = self.program.how_it_ended()
        self._is_cut_short &= self.exit is not Exit.SAVED and self.program.status != 0
        if self._is_cut_short:
            self.exit = Exit.SAVED
            self._take(protocol.on_exit(self._state, self.exit, now_s=time.monotonic()))
            return
        if self._continuity:
            self._continuity.observe(self.program)
            if self.exit is Exit.SAVED:
                self._continuity.after_save(self.program, was_preempted=self._state.preempted)
            elif self.exit is Exit.OUT_OF_MEMORY:
                self._no_restart_because = self._continuity.obstacle_to_restart(self.program)
        if self.stopped_because:
            self.exit = Exit.SAVED  # its checkpoint is kept, and a new job may continue from it
            self._take(protocol.on_exit(self._state, Exit.OTHER, now_s=time.monotonic()))
            return
        if self._earlier_batches and self.program.was_warned_too_early:
            self.exit = Exit.SAVED  # its last checkpoint holds all that it has done
        if self.exit is Exit.SAVED:
            self._note_save()
        self._asked_s = self._instruction = None
        self._publish()
        how = Exit.OTHER if self.ending_signal else self.exit
        is_unfinished = self.exit is Exit.SAVED or self.program.status or self.program.was_cut_short_by_sigterm
        # The signal of the grace time may have ended the program before the wrapper heard of it.
        if is_unfinished and not self.ending_signal and self._is_in_grace_time():
            self._state, how = protocol.on_preempted(self._state)[0], Exit.SAVED
        self._take(protocol.on_exit(self._state, how, now_s=time.monotonic()))

    def _note_save(self) -> None:
        self._failed_save = ""
        save_s = time.monotonic() - self._asked_s if self._asked_s else None
        self.report = replace(self.report, save_s=save_s or self.report.save_s)
        if self._keeper:
            self._keeper.after_exit(self.program, save_s)
            is_on_a_signal = self._state.interrupted or not self._state.asked
            if is_on_a_signal and not self._state.out_of_time and self._keeper.takes_save_for_limit():
                self._state, _ = protocol.on_time_up(self._state)

    def _is_in_grace_time(self) -> bool:
        return bool(self._preemption and self._preemption.ask_slurm())

    def _on_request(self, member: Member, request: ProgramRequest) -> None:
        """This runs in the thread of the process that asks, so it may wait for a disk or for Slurm."""
        match request.topic:
            case "loaded" | "read_once" | "read_again" | "keep" | "written" | "copy" | "disregard" if self._continuity:
                answer_about_file(self._continuity, member, request)
            case "stop":
                self._stopped_because = request.cause
                member.send(b"noted")
            case "failed_allocation":
                self.program.has_failed_an_allocation = True
                member.send(b"noted")
            case "sigterm":
                is_preempted = self._is_in_grace_time()
                self._calls.put(lambda: member.send(self._answer_sigterm(is_preempted)))
            case _:
                self._calls.put(lambda: member.send(self._answer(request)))

    def _answer_sigterm(self, is_preempted: bool) -> bytes:
        """A pinned program could not resume correctly from a checkpoint, so the signal takes its course."""
        if is_preempted:
            self._check_before_save()
        return b"preempted" if is_preempted and not self._pinned_because() else b"no"

    def _answer(self, request: ProgramRequest) -> bytes:
        if not self._continuity:
            return b"yes"
        match request.topic:
            case "start":
                self._continuity.check_start(request.position, request.path)
            case "may_checkpoint":
                return b"yes" if self._prepare_for_checkpoint(path_of(request.path)) else b"no"
            case "save_failed":
                return b"noted" if self._goes_on_after_failed_save(request.cause) else b"no"
            case "checkpointed" | "not_checkpointed" if self._keeper:
                position = request.position if request.topic == "checkpointed" else None
                if position:
                    self._failed_save = ""
                    self._continuity.after_checkpoint(self.program, position, self._decisive_file)
                self._keeper.after_checkpoint(position.batches if position else None, request.seconds, self.program)
            case "forget":
                self._continuity.forget()
            case "checkpoint_dir" if self.program.a_training_has_finished:
                self._continuity.set_checkpoint_aside()
        return b"stop" if self.stopped_because else b"yes"

    def _goes_on_after_failed_save(self, cause: str) -> bool:
        if not self._keeper or self._state.preempted:
            return False
        self._failed_save = f"its save failed ({cause})"
        self._keeper.after_failed_save()
        self._take(protocol.on_cannot_save(self._state))
        return True

    def _prepare_for_checkpoint(self, decisive_file: str) -> bool:
        self._decisive_file = decisive_file
        self._check_before_save()
        if self._pinned_because():
            return False
        if self._keeper:
            self._keeper.before_checkpoint(self.program, Path(decisive_file))
        return True

    def _await_signals(self) -> None:
        while True:
            received = signal.sigwaitinfo(PASSED_ON)
            reached_program = received.si_pid == 0 or processes.is_whole_job_signal(received.si_pid)
            is_preempted = received.si_signo in _WARNINGS and self._is_in_grace_time()
            if is_preempted and received.si_signo == signal.SIGTERM:
                continue  # the next tick asks the program to save
            self._calls.put(lambda n=received.si_signo, r=reached_program: self._on_signal(n, r))  # type: ignore[misc]

    def _on_signal(self, number: int, reached_program: bool) -> None:
        if self.exit:
            if number in _ENDING:
                self._status = -number
            return
        if number == signal.SIGUSR1 and self.program.has_its_own_use_for(number):
            if self._continuity and self.program.is_adapted:
                self._continuity.forget()
        elif number == signal.SIGUSR1 and self._has_slice:
            self._check_before_save()
            self._reached_program = number if reached_program else None
            self._state = protocol.on_interrupt(self._state)
            return
        if number == signal.SIGTERM or (number in _ENDING and not processes.catches(self.program.pid, number)):
            self.ending_signal = number
        if not reached_program:
            if sharing.is_shared() and number in _ENDING and not processes.catches(self.program.pid, number):
                sharing.disconnect()
            self.program.pass_on(number)

    def _publish(self) -> None:
        pinned_because = self._pinned_because()[:200]
        self._announce(pinned_because)
        if self._keeper:
            self._keeper.tell_outlook(self.program, can_save=self._can_save(), is_pinned=bool(pinned_because))
        program, state, before = self.program, self._state, self.report
        stalled_since_s = self._restarting_since_s or program.stalled_since_s
        self._reported_s = time.monotonic()
        report = replace(
            before,
            sequence=before.sequence + 1,
            phase=state.phase,
            move=state.move,
            answered=state.answered,
            can_save=self._can_move() and not (state.preempted or state.out_of_time),
            pinned_because=_why_left_alone(state) or pinned_because or self._failed_save,
            may_restart=bool(pinned_because or self._failed_save) and self._can_go_back() and not state.preempted,
            sees_failed_allocations=program.sees_failed_allocations,
            stalled_s=self._stalled_s + (time.monotonic() - stalled_since_s if stalled_since_s else 0.0),
        )
        report = reports.with_progress(report, program, self._earlier_batches)
        self.report = reports.with_peak(report, program, self._link.used_mib())
        self._link.publish(self.report)

    def _announce(self, pinned_because: str) -> None:
        if pinned_because and pinned_because not in self._said_pins:
            self._said_pins.add(pinned_because)
            self._link.say(f"the job will not {self._cannot}: {pinned_because}")
            self._add_notice(f"it will not {self._cannot}: {pinned_because}")
