import numpy as np
import pytest

from slurm_miso import catalogue
from slurm_miso.model.snapshot import Job, Rate
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.profiles import miso_curves
from slurm_miso.wrapper.program.meter import Meter

A100, H100 = catalogue.gpu_model("A100-40GB"), catalogue.gpu_model("H100-80GB")
PRIOR = Prior(miso_curves().values())
FLAT, STEEP = (1.0, 1.0, 1.0, 1.05, 1.2), (0.5, 0.88, 1.0, 1.7, 3.3)


def rates(model=A100, **by_size):
    profiles = {f"g{profile.compute}": profile for profile in model.profiles}
    return tuple(Rate(model.name, profiles[n].name, model.share(profiles[n]), rate) for n, rate in by_size.items())


def believed(model=A100, **facts):
    return PRIOR(Job("1", 0, **facts), model)


def test_a_prediction_moves_the_belief_and_narrows_it_and_a_measurement_overrules_it():
    assert believed(predicted=STEEP).speeds[0] + 0.1 < believed().speeds[0] < believed(predicted=FLAT).speeds[0] - 0.2
    assert believed(predicted=FLAT).spread[0] < believed().spread[0] / 2
    measured = believed(predicted=FLAT, rates=rates(g1=2, g7=10))
    assert measured.speeds[0] == pytest.approx(0.2) and measured.spread[0] == pytest.approx(0)


def test_history_stands_in_until_the_job_behaves_otherwise():
    earlier = rates(g1=10, g7=10.1)
    assert believed(like_rates=earlier).speeds == (1.0,) * 5
    assert believed(like_rates=earlier, rates=rates(g7=10.2)).speeds[0] > 0.97
    for own in (rates(g7=40), rates(g3=2), rates(g2=100)):
        assert believed(like_rates=earlier, rates=own) == believed(rates=own)


def test_a_curve_carries_over_by_share_of_the_multiprocessors_until_it_is_measured():
    elsewhere = rates(g1=1, g3=3, g7=7)
    assert believed(H100, rates=elsewhere).speeds == pytest.approx(list(map(H100.share, H100.profiles)), abs=0.03)
    assert believed(H100, rates=elsewhere + rates(H100, g1=20, g7=20)).speeds == (1.0,) * 5


@pytest.mark.parametrize(
    "steps_s",
    [
        pytest.param([40, 25, *[0.1] * 200], id="compilation"),
        pytest.param([*np.linspace(0.28, 0.1, 10), *[0.1] * 200], id="warm-up"),
        pytest.param([*[0.1] * 50, 30] * 4, id="evaluation"),
        pytest.param([0.1, 0.1, 0.1, 2] * 60, id="a loader that stalls"),
        pytest.param([*[1.5] * 12, *[0.1] * 200], id="a cold cache"),
    ],
)
def test_a_pause_is_not_taken_for_a_slow_slice(steps_s):
    meter = Meter()
    for batches, at_s in enumerate(np.cumsum([0, *steps_s])):
        meter.add(at_s, batches)
    assert meter.rate()[0] == pytest.approx(10, rel=0.05)
