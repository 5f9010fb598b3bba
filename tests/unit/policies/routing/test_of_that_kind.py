import pytest

from slurm_miso.policies.routing.of_that_kind import of_that_kind
from slurm_miso.policies.routing.proved import proved
from slurm_miso.policies.routing.refusal import Rule
from tests.unit.policies.routing.kinds import A100, HOUR_S, evidence_of, run, runs, waiting

SEEDS, RATES = [1, 2, 3, 4, 5], ["1e-5", "2e-5", "3e-5", "5e-5", "1e-4"]
HASHES = [f"{letter * 6}0123" for letter in "abcde"]


def verdict(watched, job):
    return of_that_kind(proved(evidence_of(watched), job, A100), job)


def sweep(command, values, step_mib=0):
    return [run(at, command.format(value), peak_mib=2000 + at * step_mib) for at, value in enumerate(values)]


@pytest.mark.parametrize(
    ("command", "values", "value"),
    [
        pytest.param("train --batch {}", [32] * 5, 32, id="the same command"),
        pytest.param("train --seed {}", SEEDS, 6, id="the next seed"),
        pytest.param("train --random_seed={}", SEEDS, 31337, id="any seed"),
        pytest.param("train --lr {}", RATES, 0.3, id="any learning rate"),
        pytest.param("train optim.learning_rate={}", RATES, 0.3, id="one in Hydra's form"),
        pytest.param("train --out runs/{}", SEEDS, 30, id="a serial number with no name"),
        pytest.param("train --id {}", HASHES, "ffffff0123", id="a hash"),
        pytest.param("train --batch {}", [16, 16, 32, 64, 64], 48, id="a size between sizes with one peak"),
    ],
)
def test_a_job_is_of_the_kind(command, values, value):
    assert verdict(sweep(command, values), waiting(command.format(value))) is None


@pytest.mark.parametrize(
    ("command", "values", "value", "words"),
    [
        pytest.param("train --batch {}", [32] * 5, 256, "`batch` is 256, and the watched jobs of its kind all had 32"),
        pytest.param("train --batch {}", [32] * 5, 16, "all had 32", id="a smaller number may take more too"),
        pytest.param("train --model llama-{}b", [1] * 5, 7, "one of its numbers is 7", id="a model's size"),
        pytest.param("train --seq_len {}", [8, 16, 16, 32, 32], 4096, "only 8 to 32", id="far outside the range"),
        pytest.param("train --patch {}", [60, 61, 62, 63, 64], 2, "only 60 to 64", id="far below it"),
        pytest.param("train --seed {}", [1] * 5, 2, "all had 1", id="even a seed must have varied"),
        pytest.param("train --id {}", HASHES[:1] * 5, HASHES[1], "`id` is unlike", id="so must a hash"),
    ],
)
def test_a_job_is_not_of_the_kind(command, values, value, words):
    refusal = verdict(sweep(command, values), waiting(command.format(value)))
    assert refusal.rule is Rule.OF_THAT_KIND and words in refusal.why and refusal.remedy


def test_a_number_that_has_moved_the_peak_a_little_may_hardly_leave_its_range():
    command, lengths = "train --length {}", [100, 200, 300, 400, 500]
    assert verdict(sweep(command, lengths), waiting(command.format(2000))) is None
    assert verdict(sweep(command, lengths, step_mib=50), waiting(command.format(2000)))
    assert verdict(sweep(command, lengths, step_mib=50), waiting(command.format(510))) is None


def test_one_number_that_has_varied_does_not_excuse_another():
    watched = sweep("train --seed {} --batch 32", SEEDS)
    assert "`batch`" in verdict(watched, waiting("train --seed 3 --batch 64")).why


def test_runs_on_slices_widen_the_range():
    watched, job = sweep("train {}", SEEDS), waiting("train 100")
    assert verdict(watched, job) and not verdict([*watched, run(9, "train 40", profile="1g.5gb")], job)


@pytest.mark.parametrize(
    ("minutes", "limit_s", "is_of_the_kind"),
    [
        pytest.param([2] * 5, 48 * HOUR_S, False, id="smoke tests do not prove a long run"),
        pytest.param([2, 3, 4, 5, 10], 48 * HOUR_S, False, id="even if their limits varied"),
        pytest.param([60, 60, 90, 120, 240], 48 * HOUR_S, True, id="real runs whose limits varied"),
        pytest.param([240] * 5, 5 * HOUR_S, False, id="real runs with one limit"),
        pytest.param([60, 60, 90, 120, 240], None, False, id="no limit"),
        pytest.param([None] * 5, None, True, id="none of them had a limit"),
    ],
)
def test_the_time_limit_is_one_of_the_numbers(minutes, limit_s, is_of_the_kind):
    watched = [run(number, limit_s=limit and 60 * limit) for number, limit in enumerate(minutes)]
    assert (verdict(watched, waiting(limit_s=limit_s)) is None) == is_of_the_kind


def test_a_task_of_a_watched_array_is_of_its_kind_whatever_its_limit():
    watched = [*runs(4), run(5, job_id="7_1")]
    assert verdict(watched, waiting(array="7", limit_s=60)) is None
    assert verdict(watched, waiting(array="8", limit_s=60))
