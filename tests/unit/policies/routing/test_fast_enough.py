import pytest

from slurm_miso.policies.routing.fast_enough import fast_enough
from slurm_miso.policies.routing.proved import proved
from slurm_miso.policies.routing.refusal import Rule
from tests.unit.policies.routing.kinds import A100, PRIOR, evidence_of, run, runs, waiting

RATE = 0.1
BUSY = runs(5, use=0.95, work_rate=RATE)
NOISY = [run(at, use=0.95, work_rate=RATE * factor) for at, factor in enumerate([0.88, 0.94, 1, 1.06, 1.13])]
PROFILES = {profile.compute: profile.name for profile in A100.profiles}


def tried(*trials, **facts):
    """Each trial is a size, and the speed on it."""
    return [
        run(10 + at, profile=PROFILES[size], use=None, work_rate=speed and RATE * speed, **facts)
        for at, (size, speed) in enumerate(trials)
    ]


def verdict(watched, max_slowdown=1.5):
    return fast_enough(proved(evidence_of(watched), waiting(), A100), A100, max_slowdown, PRIOR)


@pytest.mark.parametrize(
    ("watched", "proved_size", "trial_size"),
    [
        pytest.param(runs(5, use=0.05), 1, None, id="with no rate, a light job gets the smallest size"),
        pytest.param(runs(5, use=0.3), 3, None, id="a busier one what its use allows"),
        pytest.param([*runs(5, use=0.05), run(6, use=0.6)], 4, None, id="the busiest job decides"),
        pytest.param(runs(5, use=0.05, peak_mib=5000), 2, None, id="no size without the memory"),
        pytest.param(BUSY, None, 4, id="with a rate, the largest size is tried first"),
        pytest.param([*BUSY, *tried((4, 1.0))], 4, 3, id="then the next"),
        pytest.param([*BUSY, *tried((4, 1.0), (3, 1.0), (2, 0.95), (1, 0.8))], 1, None, id="down to the smallest"),
        pytest.param([*BUSY, *tried((4, 0.95), (3, 0.9), (2, 0.5))], 3, None, id="until one is too slow"),
        pytest.param([*BUSY, *tried((4, 0.8), (3, 0.72))], 3, None, id="or is bound to be"),
        pytest.param([*BUSY, *tried((4, 1.0), seconds=90_000)], 4, 3, id="elapsed time plays no part"),
        pytest.param(runs(5, use=0.3, work_rate=RATE), 3, 2, id="sizes that its use allows need no trial"),
        pytest.param([*runs(5, work_rate=RATE), *tried((1, 0.4))], 2, None, id="a measurement overrules its use"),
        pytest.param([*NOISY, *tried((4, 0.69))], None, 4, id="a close result is tried again"),
        pytest.param([*NOISY, *tried(*[(4, 0.68)] * 4)], 4, None, id="but not for ever"),
    ],
)
def test_the_sizes(watched, proved_size, trial_size):
    sizes = verdict(watched)
    assert [size and size.compute for size in (sizes.proved, sizes.trial)] == [proved_size, trial_size]


@pytest.mark.parametrize(
    ("watched", "words"),
    [
        pytest.param(runs(5, use=0.95), "95% busy", id="a busy job with no rate is never tried"),
        pytest.param([*runs(5, work_rate=0.05), *tried((1, 1.4))], "job 10 worked far harder", id="it has changed"),
        pytest.param(runs(5, use=None), "neither", id="nothing is known"),
        pytest.param(runs(5, use=1.0, work_rate=1.0), "by its rate of work", id="it fills the GPU"),
        pytest.param([*BUSY, *tried((4, 0.55))], "by its rate of work", id="the first trial was too slow"),
        pytest.param([*BUSY, *tried(*[(4, None)] * 4)], "no steady rate", id="slices give no rate"),
        pytest.param([run(at, use=0.9, work_rate=0.01 * 2**at) for at in range(5)], "no steady rate", id="unlike jobs"),
    ],
)
def test_no_size_is_fast_enough(watched, words):
    refusal = verdict(watched)
    assert refusal.rule is Rule.FAST_ENOUGH and words in refusal.why


def test_a_kind_that_seemed_to_have_changed_is_watched_again():
    before = [*runs(5, work_rate=0.05), *tried((1, 1.4))]
    assert verdict([*before, *runs(5, first=20, work_rate=0.05)]).proved.compute == 1
    assert verdict([*before, *runs(5, first=20, use=1.0, work_rate=0.9)]).rule is Rule.FAST_ENOUGH


def test_the_site_says_how_slow_is_too_slow():
    assert verdict(runs(5, use=0.95), max_slowdown=3).proved.compute == 3
    assert verdict(runs(5, use=0.05), max_slowdown=1).rule is Rule.FAST_ENOUGH
