"""MISO's optimiser, and the estimator that feeds it on a cluster."""

from itertools import permutations

import pytest
from msgspec.structs import replace

from slurm_miso import catalogue
from slurm_miso.model.snapshot import Floor, Gpu, Job, Rate
from slurm_miso.policies.baselines.miso import optimise
from slurm_miso.policies.packing import grid_of
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.unit.policies.scenes import plan, running

A100, H100 = catalogue.gpu_model("A100-40GB"), catalogue.gpu_model("H100-80GB")
SLOWDOWNS = {  # on 1g, 2g, 3g and 4g
    "A": (3.0, 1.6, 1.2, 1.1),
    "B": (None, 3.0, 2.0, 1.6),
    "C": (1.3, 1.1, 1.05, 1.0),
    "D": (None, None, 1.9, 1.5),
}


def speeds(names):
    return tuple((*(1 / it if it else 0.0 for it in SLOWDOWNS[name]), 1.0) for name in names)


def advertised(names):
    """The largest size that a newcomer may need."""
    fits = (
        it.compute
        for n, it in enumerate(A100.profiles)
        if optimise(A100, (*speeds(names), (0.0,) * n + (1.0,) * (5 - n)))
    )
    return max(fits, default=None)


@pytest.mark.parametrize(
    ("names", "sizes", "slowdown", "room"),
    [
        ("A", [7], 1.0, 4),
        ("AB", [3, 4], 1.4, 4),  # the artifact lacks the layout 4,3, and so gives 3 and 3, at 1.6
        ("ABC", [2, 4, 1], 1.5, 3),
        ("ABCD", [1, 2, 1, 3], 2.3, None),
    ],
)
def test_the_worked_example(names, sizes, slowdown, room):
    mean, places = optimise(A100, speeds(names))
    assert [A100.profiles[grid_of(A100).sizes[number]].compute for number in places] == sizes
    assert mean == pytest.approx(slowdown)
    assert advertised(names) == room


@pytest.mark.parametrize("name", catalogue.listings())
def test_it_agrees_with_trying_every_placement(name):
    model = catalogue.gpu_model(name)
    curves = [tuple(model.share(it) ** power for it in model.profiles) for power in (0.2, 0.6, 1.0)]
    places = [(size, it.mask(start)) for size, it in enumerate(model.profiles) for start in it.starts]
    apart = (it for it in permutations(places, 3) if sum(m for _, m in it) == it[0][1] | it[1][1] | it[2][1])
    best = min(sum(1 / curve[size] for curve, (size, _) in zip(curves, it, strict=True)) / 3 for it in apart)
    assert optimise(model, tuple(curves))[0] == pytest.approx(best)


def believed(model, *rates, floor=None):
    seen = tuple(Rate(A100.name, name, A100.share(A100.profile(name)), rate) for name, rate in rates)
    return Prior(miso_curves().values())(Job("1", 0, floor or Floor(), rates=seen), model)


def test_the_belief_passes_through_what_was_seen_and_learns_from_it():
    steep, flat = believed(A100, ("3g.20gb", 5), ("7g.40gb", 10)), believed(A100, ("3g.20gb", 9.5), ("7g.40gb", 10))
    assert (steep.speeds[2], flat.speeds[2], steep.whole_rate) == pytest.approx((0.5, 0.95, 10))
    assert steep.speeds[0] < 0.25 and flat.speeds[0] > 0.5


def test_the_belief_is_nothing_below_the_floor_and_carries_over_by_share():
    assert believed(A100, floor=Floor(9000)).speeds[0] == 0
    assert believed(H100, ("3g.20gb", 5), ("7g.40gb", 10)).speeds[2] == pytest.approx(0.52, abs=0.02)


@pytest.mark.parametrize("allows_caps", [True, False])
def test_jobs_are_profiled_under_mps_only_on_a_card_that_allows_caps(allows_caps):
    facts = {"resizable": True, "movable": True, "may_share": True}
    jobs = running("a", "4g.20gb", **facts), running("b", "3g.20gb", 4, **facts)
    made = plan(*jobs, gpus=[Gpu("n", 0, replace(A100, allows_mps_caps=allows_caps))], policy="miso")
    assert any(change.place.shared for change in made.changes) == allows_caps
