"""The believed curve: the mean of known curves, weighted by how well each matches what the job has shown."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor, Job, Rate
from slurm_miso.speed.curve import Curve, Vector

_MISMATCH = 0.06  # in log speed: the spread within which a known curve counts as a match
_OTHER_FLOOR = 0.03  # jobs that need more memory also gain more from a large slice
# Short steps leave a GPU waiting for the CPU, so curves with a like step time are a better guide.
_OTHER_PACE, _MOST_FOR_PACE = 0.25, 6.0


class Belief(NamedTuple):
    speeds: tuple[float, ...]  # for each profile, relative to the whole GPU; 0 below the job's floor
    whole_rate: float | None  # batches a second on the whole GPU, once any rate has been seen


Speeds = Callable[[Job, GpuModel], Belief]


class Prior:
    def __init__(self, curves: Iterable[Curve]) -> None:
        self._curves = tuple(curves)
        self._believed = lru_cache(maxsize=1 << 14)(self._believe)
        self._log_speeds = lru_cache(maxsize=1024)(self._log_speeds_at)
        self._weights = lru_cache(maxsize=1024)(self._weights_by_floor)
        self._log_steps = np.log([curve.step_s for curve in self._curves])

    def __call__(self, job: Job, model: GpuModel) -> Belief:
        return self._believed(job.rates, job.floor, model)

    def _log_speeds_at(self, shares: tuple[float, ...]) -> Vector:
        return np.log([curve.at(shares) for curve in self._curves])

    def _weights_by_floor(self, floor: Floor, model: GpuModel) -> Vector:
        is_alike = [_admitted(curve.floor, model) == _admitted(floor, model) for curve in self._curves]
        # A floor that is a share of the GPU is only the site's default, and says nothing of the job.
        return np.where(np.array(is_alike) | bool(floor.memory_share), 1.0, _OTHER_FLOOR)

    def _believe(self, rates: tuple[Rate, ...], floor: Floor, model: GpuModel) -> Belief:
        # Rates from two models differ by more than size, so one model's are used: this one's, or the latest.
        source = model.name if not rates or any(rate.model == model.name for rate in rates) else rates[-1].model
        seen = sorted((rate.sm_share, rate.batches_per_s) for rate in rates if rate.model == source)
        shares, seen_shares = tuple(map(model.share, model.profiles)), tuple(share for share, _ in seen)
        at_sizes, at_seen = self._log_speeds(shares), self._log_speeds(seen_shares)
        admitted, weights = _admitted(floor, model), self._weights(floor, model).copy()
        if not seen:
            return Belief(tuple((weights @ np.exp(at_sizes) / weights.sum() * admitted).tolist()), None)

        gaps = np.log([rate for _, rate in seen]) - at_seen
        misfit = gaps.var(axis=1) * len(seen) / (2 * _MISMATCH**2)
        pace = gaps.mean(axis=1) + self._log_steps
        misfit += np.minimum(pace**2 / (2 * _OTHER_PACE**2), _MOST_FOR_PACE)
        weights *= np.exp(misfit.min() - misfit)
        weights /= weights.sum()
        # The mean curve is bent to pass through every measurement.
        log_rates = weights @ at_sizes + np.interp(shares, seen_shares, weights @ gaps)
        believed = np.maximum.accumulate(np.exp(log_rates))  # noise aside, a larger slice is never slower
        return Belief(tuple((believed / believed[-1] * admitted).tolist()), float(believed[-1]))


@lru_cache(maxsize=1024)
def _admitted(floor: Floor, model: GpuModel) -> list[bool]:
    return [floor.admits(model, profile) for profile in model.profiles]
