"""The wrapper's state machine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_miso.model.messages import Instruction, Phase, Verb
from slurm_miso.wrapper import protocol
from slurm_miso.wrapper.protocol import Effect, Exit, WrapperState


def play(*events, can_save=True):
    """An event is (verb, move), an Exit, "usr1", or a number of seconds that pass. Yields each state and effect."""
    state, now_s = WrapperState(), 0.0
    for event in events:
        if isinstance(event, tuple):
            instruction = Instruction(0, event[1], event[0], "", wait_s=100)
            state, effect = protocol.on_instruction(state, instruction, can_save=can_save, now_s=now_s)
        elif isinstance(event, Exit):
            if state.phase not in (Phase.RUNNING, Phase.SAVING):
                continue
            state, effect = protocol.on_exit(state, event, now_s=now_s)
        else:
            state = protocol.on_interrupt(state) if event == "usr1" else state
            now_s += 0 if event == "usr1" else event
            state, effect = protocol.on_tick(state, can_save=can_save, now_s=now_s)
        yield event, state, effect


SAVE, GO, STAY, STOP = ((verb, 5) for verb in Verb)


@pytest.mark.parametrize(
    ("events", "effects", "phase"),
    [
        pytest.param([SAVE, Exit.SAVED, GO], "ASK PARK", Phase.PARKED, id="a move"),
        pytest.param([SAVE, SAVE, Exit.SAVED, SAVE], "ASK", Phase.SAVED, id="an instruction that is read again"),
        pytest.param([SAVE, Exit.SAVED, STAY], "ASK RESTART", Phase.RUNNING, id="called off after the save"),
        pytest.param([SAVE, STAY], "ASK CANCEL", Phase.RUNNING, id="called off before it"),
        pytest.param([SAVE, STAY, Exit.SAVED], "ASK CANCEL RESTART", Phase.RUNNING, id="a late save"),
        pytest.param([SAVE, Exit.SAVED, 101, GO], "ASK RESTART", Phase.RUNNING, id="a go that comes too late"),
        pytest.param(
            [SAVE, Exit.SAVED, GO, 61, (Verb.STAY, 6)], "ASK PARK REQUEUE", Phase.PARKED, id="parked for good"
        ),
        pytest.param([SAVE, Exit.OTHER], "ASK FINISH", Phase.ENDED, id="it ends as it is asked"),
        pytest.param(["usr1", Exit.SAVED, STOP], "ASK FINISH", Phase.ENDED, id="the time limit"),
        pytest.param(["usr1", Exit.SAVED, 61], "ASK RESTART", Phase.RUNNING, id="a signal with no daemon"),
        pytest.param([Exit.OUT_OF_MEMORY, STAY, (Verb.GO, 6)], "PARK", Phase.PARKED, id="out of memory"),
        pytest.param([Exit.OUT_OF_MEMORY, 61], "FINISH", Phase.ENDED, id="out of memory with no daemon"),
    ],
)
def test_scenarios(events, effects, phase):
    played = list(play(*events))
    assert [effect.name for *_, effect in played if effect is not Effect.NONE] == effects.split()
    assert played[-1][1].phase is phase


EVENTS = st.lists(
    st.tuples(st.sampled_from(Verb), st.integers(1, 4)) | st.sampled_from([*Exit, "usr1", 1, 70, 200]), max_size=25
)


@given(EVENTS)
def test_it_parks_only_a_stopped_program_and_then_never_restarts_it(events):
    is_running, has_parked = True, False
    for event, state, effect in play(*events):
        is_running = effect is Effect.RESTART or (is_running and not isinstance(event, Exit))
        has_parked |= effect is Effect.PARK
        assert is_running == (state.phase in (Phase.RUNNING, Phase.SAVING))
        assert has_parked == (state.phase is Phase.PARKED)


@given(EVENTS)
def test_a_program_that_cannot_save_is_never_signalled(events):
    assert Effect.ASK not in [effect for *_, effect in play(*events, can_save=False)]
