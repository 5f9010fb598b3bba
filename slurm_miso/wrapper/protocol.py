"""The wrapper's side of a move, as a pure state machine. docs/architecture.md has the table of its steps."""

from dataclasses import dataclass, replace
from enum import Enum, auto

from slurm_miso.model.messages import WAITING, Instruction, Phase, Verb

ANSWER_WAIT_S = 60.0  # for an instruction, when no move has said how long to wait


class Effect(Enum):
    NONE = auto()
    ASK = auto()  # signal the program
    CANCEL = auto()  # tell the program that it need not save after all
    RESTART = auto()  # start the program again on the same slice
    PARK = auto()
    REQUEUE = auto()  # the daemon has not requeued the job, so ask Slurm directly
    FINISH = auto()
    AWAIT_SLURM = auto()  # the job is being preempted, and its program has stopped
    AT_LIMIT = auto()  # its time is up, and its program has stopped


class Exit(Enum):
    SAVED = auto()
    OUT_OF_MEMORY = auto()
    OTHER = auto()


@dataclass(frozen=True)
class WrapperState:
    phase: Phase = Phase.RUNNING
    move: int = 0
    answered: int = 0
    taken: int = 0  # the largest number of any instruction so far
    deadline_s: float | None = None
    asked: bool = False  # this start of the program has been asked to save
    interrupted: bool = False  # a signal from outside still awaits its save
    preempted: bool = False  # Slurm's grace time has begun, so the daemon's instructions no longer count
    out_of_time: bool = False  # the program is stopped for the time limit, so they do not count either


Step = tuple[WrapperState, Effect]


def on_instruction(state: WrapperState, instruction: Instruction, *, can_save: bool, now_s: float) -> Step:
    if (
        state.preempted
        or state.out_of_time
        or state.phase in (Phase.PARKED, Phase.ENDED)
        or instruction.move < state.taken
        or instruction.move <= state.answered
    ):
        return state, Effect.NONE
    if instruction.verb is Verb.SAVE:
        return _on_save(state, instruction, can_save, now_s) if instruction.move > state.taken else (state, Effect.NONE)
    state = replace(state, answered=instruction.move, taken=instruction.move)
    if state.phase in WAITING and instruction.verb is Verb.GO:
        return replace(state, phase=Phase.PARKED, deadline_s=now_s + ANSWER_WAIT_S), Effect.PARK
    if state.phase in WAITING and instruction.verb is Verb.STOP:
        return replace(state, phase=Phase.ENDED, deadline_s=None), Effect.FINISH
    if state.phase is Phase.OUT_OF_MEMORY:
        return state, Effect.NONE  # this "stay" was about an earlier move
    return _carry_on(replace(state, move=instruction.move))


def _on_save(state: WrapperState, instruction: Instruction, can_save: bool, now_s: float) -> Step:
    state = replace(state, taken=instruction.move)
    if state.phase is Phase.OUT_OF_MEMORY:
        return state, Effect.NONE
    if state.phase is not Phase.RUNNING:
        return replace(state, move=instruction.move, deadline_s=now_s + instruction.wait_s), Effect.NONE
    if not can_save:
        return replace(state, move=instruction.move), Effect.NONE
    return replace(
        state, phase=Phase.SAVING, move=instruction.move, deadline_s=now_s + instruction.wait_s, asked=True
    ), Effect.ASK


def _carry_on(state: WrapperState) -> Step:
    running = replace(state, phase=Phase.RUNNING, deadline_s=None)
    if state.phase is Phase.SAVED:
        return replace(running, asked=False, interrupted=False), Effect.RESTART
    return running, Effect.CANCEL if state.phase is Phase.SAVING and not state.interrupted else Effect.NONE


def on_interrupt(state: WrapperState) -> WrapperState:
    """SIGUSR1 from outside. The program is asked as soon as it can save."""
    return replace(state, interrupted=True) if state.phase in (Phase.RUNNING, Phase.SAVING) else state


def on_preempted(state: WrapperState) -> Step:
    """The program is asked to save as soon as it can, and is never started again in this run."""
    if state.preempted or state.phase in (Phase.PARKED, Phase.ENDED, Phase.OUT_OF_TIME):
        return state, Effect.NONE
    state = replace(state, preempted=True, interrupted=True, deadline_s=None)
    return _await_slurm(state) if state.phase in WAITING else (state, Effect.NONE)


def _await_slurm(state: WrapperState) -> Step:
    """Slurm 22.05 takes a job that exits in its grace time for finished or failed, and does not requeue it."""
    return replace(state, phase=Phase.PREEMPTED), Effect.AWAIT_SLURM


def on_time_up(state: WrapperState) -> Step:
    """The program is asked to save, and this save overrides any move."""
    if state.preempted or state.phase not in (Phase.RUNNING, Phase.SAVING, Phase.SAVED):
        return state, Effect.NONE
    state = replace(state, out_of_time=True, interrupted=True, deadline_s=None)
    if state.phase is Phase.SAVED:
        return replace(state, phase=Phase.OUT_OF_TIME), Effect.AT_LIMIT
    return state, Effect.NONE


def on_more_time(state: WrapperState) -> Step:
    """The limit has been extended."""
    if not state.out_of_time or state.preempted:
        return state, Effect.NONE
    phase = Phase.SAVED if state.phase is Phase.OUT_OF_TIME else state.phase
    return _carry_on(replace(state, phase=phase, out_of_time=False, interrupted=False))


def on_restart_due(state: WrapperState) -> Step:
    """--save-every, for a program that saves only as it exits."""
    if state.phase is not Phase.RUNNING or state.interrupted:
        return state, Effect.NONE
    return replace(state, phase=Phase.SAVING, move=0, asked=True), Effect.ASK


def on_tick(state: WrapperState, *, can_save: bool, now_s: float) -> Step:
    if state.phase is Phase.RUNNING and state.interrupted and can_save:
        return replace(state, phase=Phase.SAVING, move=0, asked=True), Effect.ASK
    if state.deadline_s is None or now_s < state.deadline_s:
        return state, Effect.NONE
    if state.phase is Phase.PARKED:
        return replace(state, deadline_s=now_s + ANSWER_WAIT_S), Effect.REQUEUE
    if state.phase is Phase.OUT_OF_MEMORY:
        return replace(state, phase=Phase.ENDED, deadline_s=None), Effect.FINISH
    return _carry_on(state)


def on_cannot_save(state: WrapperState) -> Step:
    """The program can no longer be resized, or its save has failed."""
    if state.phase is not Phase.SAVING:
        return state, Effect.NONE
    return _carry_on(replace(state, interrupted=False, out_of_time=False))


def on_exit(state: WrapperState, how: Exit, *, now_s: float) -> Step:
    unprompted = replace(state, move=0, deadline_s=now_s + ANSWER_WAIT_S)
    if how is Exit.OTHER:
        return replace(state, phase=Phase.ENDED, deadline_s=None), Effect.FINISH
    if state.preempted:
        return _await_slurm(state)
    if how is Exit.OUT_OF_MEMORY:
        return replace(unprompted, phase=Phase.OUT_OF_MEMORY, out_of_time=False), Effect.NONE
    if state.out_of_time:
        return replace(state, phase=Phase.OUT_OF_TIME), Effect.AT_LIMIT
    if state.phase is Phase.SAVING and state.move:
        return replace(state, phase=Phase.SAVED), Effect.NONE
    if state.asked and not state.interrupted:  # it saved for --save-every, or for a move that has been called off
        return replace(state, phase=Phase.RUNNING, asked=False), Effect.RESTART
    return replace(unprompted, phase=Phase.SAVED), Effect.NONE
