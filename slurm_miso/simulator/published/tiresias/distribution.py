"""Estimates a job's size and Gittins index from its service so far and the GPU time of past jobs."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from slurm_miso import assets
from slurm_miso.simulator.traces.clusters import read_distribution

QUANTUM = 3250


class Distribution:
    def __init__(self, samples: Sequence[int]) -> None:
        self._samples = sorted(samples)
        self._sums = [0, *accumulate(self._samples)]
        self._indices = [*map(self._index_from, range(len(samples))), 0.0]

    def gittins_index(self, service: float) -> float:
        return self._indices[bisect_right(self._samples, service)]

    def mean_above(self, service: float) -> float:
        """The mean of the samples above `service`. The largest sample is left out unless it is the only one."""
        passed, last = bisect_right(self._samples, service), len(self._samples) - 1
        return (self._sums[last] - self._sums[passed]) / (last - passed) if passed < last else self._samples[last]

    def _index_from(self, passed: int) -> float:
        count = len(self._samples)
        ending = min(bisect_right(self._samples, self._samples[passed] - 1 + QUANTUM), count - 1)
        chance = round((ending - passed) / (count - passed), 5)
        cost = (self._sums[ending] - self._sums[passed] + QUANTUM * (count - ending)) // (count - passed)
        return round(10**6 * chance / cost, 4)


@cache
def distribution_of(samples: tuple[int, ...] = ()) -> Distribution:
    return Distribution(samples or read_distribution(assets.DATA / "tiresias/yarn-gput1000.csv"))
