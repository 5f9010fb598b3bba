"""`mig:7` jobs in exact order fare as `gpu:1` jobs do without slurm-miso. `make oracle` plays many more stories."""

import pytest

from tests.oracle.player import REFERENCE, Record, difference, play

_LENGTH = 8


@pytest.mark.slurm
@pytest.mark.timeout(600)
def test_the_same_jobs_start_in_the_same_order_and_end_in_the_same_states():
    seeds = range(0, 24, 4)
    expected = play(seeds, REFERENCE, _LENGTH)
    found = play(seeds, "pool", _LENGTH, expected)
    assert not "".join(difference(expected[seed], found[seed]) for seed in seeds)
    assert sum(state != "PENDING" for it in expected.values() for state, _ in it.queues[-1].values()) > len(seeds)


def test_a_job_that_starts_out_of_turn_is_a_difference():
    events, first = ["submit a", "submit b"], {"a": ("PENDING", 0)}
    expected = Record(events, [first, {**first, "b": ("PENDING", 0)}])
    found = Record(events, [first, {**first, "b": ("RUNNING", 0)}])
    assert not difference(expected, expected)
    assert "b: ('PENDING', 0) with gpu:1, and ('RUNNING', 0) with mig:7" in difference(expected, found)
