"""Whose turn comes first. Each order gives the jobs' weights, and the search does the rest."""

from functools import lru_cache

import numpy as np

from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.packing import Values

_SHORT_FIRST = 0.33  # the power of its work left that a job's weight falls with
_LEAST_LEFT = 0.005  # horizons; this also bounds what a job gains by lying about its total
_NEXT_QUEUE = 0.25  # of the weight in the queue before
_ENOUGH_LENGTHS = 20


def weights(snapshot: Snapshot, rules: Rules, left_s: Values, served_s: Values) -> Values:
    left = left_s / rules.horizon_s + _LEAST_LEFT
    match rules.order:
        case "worth":
            return left**-_SHORT_FIRST
        case "shortest":
            return 1 / left
        case "fifo":
            return np.asarray(1 / np.sqrt(1 + np.arange(len(left)) / len(snapshot.gpus)))
        case "gittins" if len(snapshot.lengths_s) >= _ENOUGH_LENGTHS:
            lengths_s, indexes = _gittins(snapshot.lengths_s, rules.las_limits_s[0])
            own = indexes[np.searchsorted(lengths_s, served_s, "right")]
            # Long jobs are the last to join the lengths, so outliving them all is no sign that a job will never end.
            return np.asarray(np.maximum(np.sqrt(own / indexes.max()), _NEXT_QUEUE))
    return np.asarray(_NEXT_QUEUE ** np.searchsorted(sorted(rules.las_limits_s), served_s, "right"))


@lru_cache(maxsize=2)
def _gittins(samples_s: tuple[float, ...], quantum_s: float) -> tuple[Values, Values]:
    """The sorted lengths; and for each number of them outlived, the chance of ending in a quantum over its cost."""
    lengths_s = np.sort(samples_s)
    count, served_s = len(lengths_s), np.append(0.0, lengths_s[:-1])
    outlived, within = np.arange(count), np.searchsorted(lengths_s, served_s + quantum_s, "right")
    sums_s = np.append(0.0, lengths_s.cumsum())
    cost_s = sums_s[within] - sums_s[outlived] - (within - outlived) * served_s + (count - within) * quantum_s
    return lengths_s, np.append((within - outlived) / np.maximum(cost_s, 1.0), 0.0) + 1e-12
