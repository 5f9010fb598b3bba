import pytest

from slurm_miso.model.watched import RunEnd
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.routing.router import Router
from tests.unit.policies.routing.kinds import A100, HOUR_S, PRIOR, evidence_of, run, runs, waiting

BUSY = runs(5, use=0.95, work_rate=0.1)
DAY_S = 24 * HOUR_S


def decide(watched, held=(), **facts):
    return Router(1.5, PRIOR).decide(evidence_of(watched), waiting(**facts), A100, dict(held))


def admitted(grant):
    return [size.compute for size in A100.profiles if grant.floor.admits(A100, size)]


def test_a_grant_admits_no_whole_gpu_and_a_trial_only_its_size():
    assert admitted(decide(runs(5, peak_mib=5000))) == [2, 3, 4]
    assert admitted(decide([*BUSY, run(6, profile="4g.20gb", work_rate=0.1)])) == [3]


def test_one_job_of_a_kind_tries_a_size_at_a_time():
    assert decide(BUSY).is_trial
    assert decide(BUSY, {"6": "4g.20gb"}).rule is Rule.FAST_ENOUGH
    measured = [*BUSY, run(6, profile="4g.20gb", work_rate=0.1, end=RunEnd.RUNNING)]
    assert decide(measured, {"6": "4g.20gb", "7": "4g.20gb"}).is_trial
    beside_a_trial = decide(measured, {"8": "3g.20gb"})
    assert (beside_a_trial.is_trial, beside_a_trial.size.name) == (False, "4g.20gb")


def test_a_kind_that_has_failed_on_a_slice_is_left_alone():
    refusal = decide([*runs(5), run(6, profile="1g.5gb", end=RunEnd.FAILED), *runs(40, first=7)])
    assert refusal.rule is Rule.REPEATABLE and "job 6" in str(refusal) and "--forget" in str(refusal)


@pytest.mark.parametrize(
    ("limit_s", "facts", "size"),
    [
        pytest.param(2 * HOUR_S, {"end": RunEnd.RUNNING}, 1, id="its limit can be raised"),
        pytest.param(8 * HOUR_S, {"end": RunEnd.RUNNING}, 3, id="but only for a larger slice"),
        pytest.param(DAY_S, {}, 1, id="with no --time, its kind ends well within the limit"),
        pytest.param(DAY_S, {"seconds": 4 * HOUR_S}, 3, id="on a larger slice"),
        pytest.param(DAY_S, {"seconds": 12 * HOUR_S}, None, id="on none"),
        pytest.param(DAY_S, {"end": RunEnd.RUNNING}, None, id="nobody knows when it ends"),
        pytest.param(DAY_S, {"end": RunEnd.STOPPED}, None, id="its jobs were stopped"),
    ],
)
def test_a_job_gets_no_size_on_which_it_could_run_out_of_time(limit_s, facts, size):
    found = decide(runs(5, limit_s=limit_s, **facts), limit_s=limit_s, max_time_s=DAY_S)
    if size:
        assert found.size.compute == size
    else:
        assert isinstance(found, Refusal) and found.rule is Rule.KEPT and "--time" in found.remedy


def test_one_job_that_outlasts_its_kind_shows_that_it_may_need_its_limit():
    watched = [*runs(5, limit_s=DAY_S), run(6, limit_s=DAY_S, seconds=2 * HOUR_S, end=RunEnd.RUNNING)]
    assert decide(watched, limit_s=DAY_S, max_time_s=DAY_S).rule is Rule.KEPT
