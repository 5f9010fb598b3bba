"""When a job saves, and what the wrapper does at its time limit."""

import math

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.model.messages import Instruction, Phase, Verb
from slurm_miso.wrapper import protocol
from slurm_miso.wrapper.outlasting.timing import SaveTimes, default_interval_s, lead_s
from slurm_miso.wrapper.program.meter import Meter
from slurm_miso.wrapper.program.spec import parse_interval
from slurm_miso.wrapper.protocol import Effect, Exit, WrapperState

HOUR_S = 3600


@pytest.mark.parametrize(("typed", "seconds"), [("90s", 90), ("30 MIN", 1800), ("1h30m", 5400), ("never", math.inf)])
def test_an_interval_is_read(typed, seconds):
    assert parse_interval(typed) == seconds


@pytest.mark.parametrize("typed", ["30", "", "0m", "-5m", "0:30:00", "5 weeks"])
def test_an_interval_needs_its_unit(typed):
    with pytest.raises(MisoError, match="such as 90s"):
        parse_interval(typed)


@pytest.mark.parametrize("save_s", [0.001, 2, 600])
def test_saves_take_at_most_a_hundredth_of_the_time(save_s):
    assert save_s / default_interval_s(SaveTimes().with_save(save_s), 0, HOUR_S) <= 0.01


def test_a_large_model_is_first_saved_late_but_in_time_to_measure_its_save():
    assert default_interval_s(SaveTimes(), 40_000, None) == 4000
    assert default_interval_s(SaveTimes(), 40_000, HOUR_S) == HOUR_S / 2


def test_the_lead_covers_the_save_and_the_wait_for_it_but_leaves_time_to_work():
    slow = SaveTimes().with_save(400).with_wait(100)
    assert lead_s(SaveTimes().with_save(1), HOUR_S) < 20 and 500 < lead_s(slow, HOUR_S) < 1000
    assert lead_s(slow, 600) == 300


@pytest.mark.parametrize(("pause_s", "needed_s"), [(0, 11), (10, 31)])
def test_the_time_to_finish_includes_the_pauses_for_evaluation(pause_s, needed_s):
    meter = Meter()
    assert meter.seconds_until(21) == math.inf
    for batches in range(12):
        meter.add(batches + (pause_s if batches > 5 else 0), batches)
    assert meter.seconds_until(21) == pytest.approx(needed_s)


def saving_for_the_limit():
    moving, _ = protocol.on_instruction(WrapperState(), Instruction(0, 1, Verb.SAVE, "", 60), can_save=True, now_s=0)
    return protocol.on_time_up(moving)[0]


def test_the_time_limit_overrides_a_move():
    state = saving_for_the_limit()
    assert protocol.on_instruction(state, Instruction(0, 1, Verb.STAY, ""), can_save=True, now_s=1)[1] is Effect.NONE
    assert protocol.on_tick(state, can_save=True, now_s=1000) == (state, Effect.NONE)
    stopped, effect = protocol.on_exit(state, Exit.SAVED, now_s=2)
    assert (stopped.phase, effect) == (Phase.OUT_OF_TIME, Effect.AT_LIMIT)
    assert protocol.on_more_time(stopped)[1] is Effect.RESTART


def test_a_program_that_fails_or_cannot_save_at_the_limit_is_not_continued():
    assert protocol.on_exit(saving_for_the_limit(), Exit.OTHER, now_s=2)[1] is Effect.FINISH
    state, _ = protocol.on_cannot_save(saving_for_the_limit())
    assert state.phase is Phase.RUNNING and not state.out_of_time
