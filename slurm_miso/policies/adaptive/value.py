"""Step 2: how much a slice is worth to a job, regardless of the job's priority.

A job's own slice is worth its speed there. A new slice is worth that speed times a discount for the restart.
The constants were chosen on generated traces, and the mean completion time changes little around each of them.
"""

import math
from dataclasses import dataclass
from statistics import median

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.adaptive.job_table import JobTable, in_steps
from slurm_miso.policies.packing import Values

_UNKNOWN_WORK_HORIZONS = 2.7  # the least work that a job of unknown length is assumed to have left
_HORIZON_STEPS, _WORK_STEPS = 2, 3  # for each doubling of the arrivals, and of the work left
_LIMIT_EXPONENT = 0.5  # a job's assumed work grows with this power of its time limit
_RESTART_FACTOR = 1.6  # one move tends to cause another, so a restart is counted this many times
_PENALTY_PER_RESTART = 0.18  # added for each earlier restart, which keeps jobs away from `max_restarts`
_LEAST_SPEED = 0.1  # bounds what a larger slice can add to a pinned job's score
_PINNED_DISCOUNT = 0.75  # for giving a pinned job a whole GPU, which can never be taken back
_CROWDED_JOBS_PER_GPU = 0.75  # the load at which that discount begins to apply


@dataclass(frozen=True)
class Value:
    horizon_s: float  # how long the new layout is expected to last
    left_s: Values  # each job's remaining work, known or assumed, as time on a whole GPU
    discounts: dict[GpuModel, Values]  # for each job and size, the fraction of the speed that counts on a new slice


def value_of(table: JobTable) -> Value:
    horizon_s, left_s = _horizon_s(table), _work_left_s(table)
    rounded_s = in_steps(left_s, _WORK_STEPS)
    discounts = {
        model: _restart_discount(table, speeds, rounded_s, horizon_s) for model, speeds in table.speeds.items()
    }
    if table.rules.pinned_may_grow and not table.resizable.all():
        for model in discounts:
            discounts[model] *= _pinned_factor(table, model)
    return Value(horizon_s, left_s, discounts)


def _horizon_s(table: JobTable) -> float:
    """A layout lasts longer when few jobs have arrived recently for each GPU."""
    snapshot, usual_s = table.snapshot, table.rules.horizon_s
    arrivals = np.exp(np.minimum(table.submitted_s - snapshot.now_s, 0) / (2 * usual_s)).sum() / snapshot.gpu_count
    steps = round(math.log2(min(arrivals + 0.125, 4)) * _HORIZON_STEPS)
    return usual_s / math.sqrt(2 ** (steps / _HORIZON_STEPS))


def _work_left_s(table: JobTable) -> Values:
    """A job of unknown length is assumed to need as long as it has run, plus a typical job's remaining work."""
    is_unknown = np.isnan(table.known_left_s)
    typical_s, known_s = _UNKNOWN_WORK_HORIZONS * table.rules.horizon_s, table.known_left_s[~is_unknown]
    if len(known_s):
        # Where jobs run for hours, a new job that was assumed to be short would evict a neighbour for no gain.
        typical_s = max(typical_s, float(typical_s**0.25 * median(known_s.tolist()) ** 0.75))
    assumed_s, has_limit = typical_s + table.worked_s, ~np.isnan(table.limit_s)
    if has_limit.any():
        # A time limit is a loose bound, so it only tells longer jobs from shorter ones.
        log_limits = np.log(table.limit_s[has_limit])
        assumed_s[has_limit] *= np.exp(_LIMIT_EXPONENT * (log_limits - log_limits.mean()))
    return np.asarray(np.where(is_unknown, assumed_s, table.known_left_s))


def _restart_discount(table: JobTable, speeds: Values, left_s: Values, horizon_s: float) -> Values:
    """The fraction of its time on a new slice that the job spends working and not restarting."""
    restart_s = table.restart_s
    longest_s = np.maximum(horizon_s, 2 * restart_s)  # or a job that restarts slowly would never be worth resuming
    run_s = np.minimum(left_s[:, None] / np.maximum(speeds, 1e-6), longest_s[:, None]) + 1e-6
    # The penalty has a minimum, because cheap restarts count toward `max_restarts` too.
    penalty_s = _PENALTY_PER_RESTART * table.restarts * np.maximum(restart_s, table.rules.horizon_s / 10)
    after_penalty = np.maximum(1 - (penalty_s / longest_s)[:, None] / np.maximum(speeds, 0.1), 0.2)
    return np.asarray(run_s / (run_s + _RESTART_FACTOR * restart_s[:, None]) * after_penalty)


def _pinned_factor(table: JobTable, model: GpuModel) -> Values:
    """A pinned job keeps its size for life, so its speed counts twice, and so does the room that it takes from others.

    The factor is 1 on the job's floor.
    """
    crowding = min(max(len(table.jobs) / table.snapshot.gpu_count - _CROWDED_JOBS_PER_GPU, 0), 1)
    squared_shares = np.maximum([model.share(profile) for profile in model.profiles], table.host_shares[:, None]) ** 2
    speeds = table.speeds[model]
    factors = (1 - _PINNED_DISCOUNT * crowding * squared_shares) * np.maximum(speeds, _LEAST_SPEED)
    on_floor = factors[np.arange(len(factors)), (speeds > 0).argmax(axis=1)]
    return np.asarray(np.where(table.resizable[:, None], 1.0, factors / on_floor[:, None]))
