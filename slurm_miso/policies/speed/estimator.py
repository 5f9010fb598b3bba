"""Estimates a job's speed curve, as a mean of known curves weighted by how well each matches what is known of the job.

The prior: 32 measured curves, and the site's own if `prior` names a file. Each curve is weighted by how well it
matches the job's minimum size, its step time, and the other three sources.

A prediction: Each curve of the prior is moved 60% of the way toward the prediction. Only `policy = "miso"` makes
predictions.

History: The rates of similar jobs count as measurements on the sizes that this job has not run on.

The job's own rates: The curve passes through them. Two sizes whose measured rates are within 3% count as equally
fast.

A rate counts as measured after `measure_s` of steady work. The measurement excludes the time before the second batch,
and any period that is more than three times slower than the job's median, such as compilation, an evaluation or a
stalled data loader. On another GPU model, the curve is read at each slice's share of the multiprocessors, until the
job has been measured on that model.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor, Job, Rate
from slurm_miso.policies.speed import similar_jobs
from slurm_miso.policies.speed.curve import Curve, Vector
from slurm_miso.policies.speed.predictor import SIZES

_MATCH_WIDTH = 0.06  # in log speed: the spread within which a known curve counts as a match
_OTHER_FLOOR_WEIGHT = 0.03  # the weight of a curve with another floor: jobs that need more memory gain more from size
# Short steps leave a GPU waiting for the CPU, so curves with a similar step time are a better guide.
_STEP_TIME_WIDTH, _MAX_STEP_TIME_MISMATCH = 0.25, 6.0
_PREDICTION_ERROR = 0.1  # in log speed, on a kind of job that the predictor was not trained on
_PREDICTION_WEIGHT = 0.6  # how far each known curve is pulled toward a prediction
_PREDICTED_SHARES = tuple(size / SIZES[0] for size in SIZES[::-1])
_NO_GAIN = 1.03  # two measured rates within this factor count as equal


class Belief(NamedTuple):
    speeds: tuple[float, ...]  # for each profile, relative to the whole GPU; 0 below the job's floor
    whole_rate: float | None  # batches a second on the whole GPU, once any rate has been measured
    spread: tuple[float, ...] = ()  # for each profile, the standard deviation of its log speed; 0 where it was measured


Speeds = Callable[[Job, GpuModel], Belief]


class Prior:
    def __init__(self, curves: Iterable[Curve]) -> None:
        self._curves = tuple(curves)
        self._cached_estimate = lru_cache(maxsize=1 << 14)(self._estimate)
        self._log_speeds = lru_cache(maxsize=1024)(self._log_speeds_at)
        self._weights = lru_cache(maxsize=1024)(self._weights_by_floor)
        self._log_steps = np.log([curve.step_s for curve in self._curves])

    def __call__(self, job: Job, model: GpuModel) -> Belief:
        return self._cached_estimate(job.rates, job.like_rates, job.predicted, job.floor, model)

    def from_work(self, rates: tuple[Rate, ...], floor: Floor, model: GpuModel) -> Belief:
        """For rates of work, which follow a job's speed as batch rates do, but say nothing of the length of a step."""
        return self._cached_estimate(rates, (), (), floor, model, counts_batches=False)

    def _log_speeds_at(self, shares: tuple[float, ...]) -> Vector:
        return np.log([curve.at(shares) for curve in self._curves])

    def _weights_by_floor(self, floor: Floor, model: GpuModel) -> Vector:
        is_alike = [_admitted(curve.floor, model) == _admitted(floor, model) for curve in self._curves]
        # A floor that is a share of the GPU is only the site's default, and says nothing of the job.
        return np.where(np.array(is_alike) | bool(floor.memory_share), 1.0, _OTHER_FLOOR_WEIGHT)

    def _estimate(
        self,
        own: tuple[Rate, ...],
        like: tuple[Rate, ...],
        predicted: tuple[float, ...],
        floor: Floor,
        model: GpuModel,
        counts_batches: bool = True,
    ) -> Belief:
        measured = _of_one_model(similar_jobs.merged(own, like), model)
        shares, measured_shares = tuple(map(model.share, model.profiles)), tuple(share for share, _ in measured)
        at_sizes, at_measured = self._log_speeds(shares), self._log_speeds(measured_shares)
        mismatch = np.zeros(len(self._curves))
        if predicted:
            prediction = Curve(_PREDICTED_SHARES, tuple(predicted[0] / it for it in predicted[::-1]), 1.0, floor)
            mismatch += ((at_sizes - np.log(prediction.at(shares))) ** 2).mean(axis=1) / (2 * _PREDICTION_ERROR**2)
            at_sizes = at_sizes + _PREDICTION_WEIGHT * (np.log(prediction.at(shares)) - at_sizes)
            at_measured = at_measured + _PREDICTION_WEIGHT * (np.log(prediction.at(measured_shares)) - at_measured)
        if measured:
            log_rates = np.log([rate for _, rate in measured])
            gaps = log_rates - at_measured
            mismatch += gaps.var(axis=1) * len(measured) / (2 * _MATCH_WIDTH**2)
            if counts_batches:
                log_step_ratio = gaps.mean(axis=1) + self._log_steps
                mismatch += np.minimum(log_step_ratio**2 / (2 * _STEP_TIME_WIDTH**2), _MAX_STEP_TIME_MISMATCH)
            at_sizes = at_sizes + gaps @ _interpolation(
                measured_shares, shares
            )  # fits each curve through every measurement
        weights = self._weights(floor, model) * np.exp(mismatch.min() - mismatch)
        weights /= weights.sum()
        mean = weights @ at_sizes
        spread = tuple(np.sqrt(weights @ (at_sizes - mean) ** 2).tolist())
        estimate = _monotonic(np.exp(mean), shares, measured) if measured else weights @ np.exp(at_sizes)
        speeds = tuple((estimate / estimate[-1] * _admitted(floor, model)).tolist())
        return Belief(speeds, float(estimate[-1]) if measured else None, spread)


def _of_one_model(rates: tuple[Rate, ...], model: GpuModel) -> list[tuple[float, float]]:
    """Shares and rates from a single GPU model, since models differ in more than size: this one, or else the latest."""
    source = model.name if not rates or any(rate.model == model.name for rate in rates) else rates[-1].model
    return sorted((rate.sm_share, rate.batches_per_s) for rate in rates if rate.model == source)


@lru_cache(maxsize=1024)
def _interpolation(known: tuple[float, ...], wanted: tuple[float, ...]) -> Vector:
    """The matrix that interpolates from the first shares to the second."""
    return np.array([np.interp(wanted, known, unit) for unit in np.eye(len(known))])


def _monotonic(rates: Vector, shares: tuple[float, ...], measured: list[tuple[float, float]]) -> Vector:
    """Makes the curve non-decreasing, and flat between any two sizes whose measured rates were equal."""
    for (small, slow), (large, fast) in pairwise(measured):
        if fast < slow * _NO_GAIN:
            first, last = bisect_left(shares, small), bisect_right(shares, large)
            rates[first:last] = rates[first:last][:1]
    return np.maximum.accumulate(rates)


@lru_cache(maxsize=1024)
def _admitted(floor: Floor, model: GpuModel) -> list[bool]:
    return [floor.admits(model, profile) for profile in model.profiles]
