"""The believed curve: the mean of known curves, weighted by how well each matches what is known of the job.

docs/speed.md explains it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor, Job, Rate
from slurm_miso.speed import likeness
from slurm_miso.speed.curve import Curve, Vector
from slurm_miso.speed.predictor import SIZES

_MISMATCH = 0.06  # in log speed: the spread within which a known curve counts as a match
_OTHER_FLOOR = 0.03  # jobs that need more memory also gain more from a large slice
# Short steps leave a GPU waiting for the CPU, so curves with a like step time are a better guide.
_OTHER_PACE, _MOST_FOR_PACE = 0.25, 6.0
_PREDICTION_ERROR = 0.1  # in log speed, on a kind of job that the predictor has not met
_TRUST = 0.6  # how far each known curve is drawn toward a prediction
_PREDICTED_SHARES = tuple(size / SIZES[0] for size in SIZES[::-1])
_NO_GAIN = 1.03


class Belief(NamedTuple):
    speeds: tuple[float, ...]  # for each profile, relative to the whole GPU; 0 below the job's floor
    whole_rate: float | None  # batches a second on the whole GPU, once any rate has been seen
    spread: tuple[float, ...] = ()  # for each profile, the deviation of its log speed; 0 where it was measured


Speeds = Callable[[Job, GpuModel], Belief]


class Prior:
    def __init__(self, curves: Iterable[Curve]) -> None:
        self._curves = tuple(curves)
        self._believed = lru_cache(maxsize=1 << 14)(self._believe)
        self._log_speeds = lru_cache(maxsize=1024)(self._log_speeds_at)
        self._weights = lru_cache(maxsize=1024)(self._weights_by_floor)
        self._log_steps = np.log([curve.step_s for curve in self._curves])

    def __call__(self, job: Job, model: GpuModel) -> Belief:
        return self._believed(job.rates, job.like_rates, job.predicted, job.floor, model)

    def _log_speeds_at(self, shares: tuple[float, ...]) -> Vector:
        return np.log([curve.at(shares) for curve in self._curves])

    def _weights_by_floor(self, floor: Floor, model: GpuModel) -> Vector:
        is_alike = [_admitted(curve.floor, model) == _admitted(floor, model) for curve in self._curves]
        # A floor that is a share of the GPU is only the site's default, and says nothing of the job.
        return np.where(np.array(is_alike) | bool(floor.memory_share), 1.0, _OTHER_FLOOR)

    def _believe(
        self, own: tuple[Rate, ...], like: tuple[Rate, ...], predicted: tuple[float, ...], floor: Floor, model: GpuModel
    ) -> Belief:
        seen = _of_one_model(likeness.merged(own, like), model)
        shares, seen_shares = tuple(map(model.share, model.profiles)), tuple(share for share, _ in seen)
        at_sizes, at_seen = self._log_speeds(shares), self._log_speeds(seen_shares)
        misfit = np.zeros(len(self._curves))
        if predicted:
            foretold = Curve(_PREDICTED_SHARES, tuple(predicted[0] / it for it in predicted[::-1]), 1.0, floor)
            misfit += ((at_sizes - np.log(foretold.at(shares))) ** 2).mean(axis=1) / (2 * _PREDICTION_ERROR**2)
            at_sizes = at_sizes + _TRUST * (np.log(foretold.at(shares)) - at_sizes)
            at_seen = at_seen + _TRUST * (np.log(foretold.at(seen_shares)) - at_seen)
        if seen:
            log_rates = np.log([rate for _, rate in seen])
            gaps = log_rates - at_seen
            misfit += gaps.var(axis=1) * len(seen) / (2 * _MISMATCH**2)
            pace = gaps.mean(axis=1) + self._log_steps
            misfit += np.minimum(pace**2 / (2 * _OTHER_PACE**2), _MOST_FOR_PACE)
            at_sizes = at_sizes + gaps @ _blend(seen_shares, shares)  # each curve is bent through every measurement
        weights = self._weights(floor, model) * np.exp(misfit.min() - misfit)
        weights /= weights.sum()
        mean = weights @ at_sizes
        spread = tuple(np.sqrt(weights @ (at_sizes - mean) ** 2).tolist())
        believed = _rising(np.exp(mean), shares, seen) if seen else weights @ np.exp(at_sizes)
        speeds = tuple((believed / believed[-1] * _admitted(floor, model)).tolist())
        return Belief(speeds, float(believed[-1]) if seen else None, spread)


def _of_one_model(rates: tuple[Rate, ...], model: GpuModel) -> list[tuple[float, float]]:
    """Shares and rates. Two models differ by more than size, so one's are used: this one's, or the latest."""
    source = model.name if not rates or any(rate.model == model.name for rate in rates) else rates[-1].model
    return sorted((rate.sm_share, rate.batches_per_s) for rate in rates if rate.model == source)


@lru_cache(maxsize=1024)
def _blend(known: tuple[float, ...], wanted: tuple[float, ...]) -> Vector:
    """The matrix that interpolates from the first shares to the second."""
    return np.array([np.interp(wanted, known, unit) for unit in np.eye(len(known))])


def _rising(rates: Vector, shares: tuple[float, ...], seen: list[tuple[float, float]]) -> Vector:
    """A larger slice is never slower, and between two sizes that proved alike there is nothing to gain."""
    for (small, slow), (large, fast) in pairwise(seen):
        if fast < slow * _NO_GAIN:
            first, last = bisect_left(shares, small), bisect_right(shares, large)
            rates[first:last] = rates[first:last][:1]
    return np.maximum.accumulate(rates)


@lru_cache(maxsize=1024)
def _admitted(floor: Floor, model: GpuModel) -> list[bool]:
    return [floor.admits(model, profile) for profile in model.profiles]
