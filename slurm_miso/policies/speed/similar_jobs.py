"""Decides when the rates measured on a user's earlier jobs can be used for a new job."""

from collections.abc import Sequence
from statistics import median

from slurm_miso.model.snapshot import Rate

_MAX_RATE_RATIO = 1.3  # two rates that differ by more than this factor come from different work
# A slice can be slower than its share of the multiprocessors suggests: by 1.21 at worst, in MISO's measurements.
SLOWDOWN_MARGIN = 1.25
TOTALS_KEPT = 5
_MAX_LENGTH_RATIO = 2.0


def agree(own: Sequence[Rate], earlier: Sequence[Rate]) -> bool:
    """Whether both sets of rates could lie on one speed curve."""
    for pair in ((one, other) for one in own for other in earlier if one.model == other.model):
        small, large = sorted(pair, key=lambda rate: rate.sm_share)
        most = large.sm_share / small.sm_share * SLOWDOWN_MARGIN if large.sm_share > small.sm_share else 1.0
        if not 1 / _MAX_RATE_RATIO <= large.batches_per_s / small.batches_per_s <= most * _MAX_RATE_RATIO:
            return False
    return True


def merged(own: Sequence[Rate], earlier: Sequence[Rate]) -> tuple[Rate, ...]:
    """The earlier jobs' rates on other sizes, then the job's own. The earlier rates are dropped if they disagree."""
    sizes = {(rate.model, rate.profile) for rate in own}
    kept = (rate for rate in earlier if (rate.model, rate.profile) not in sizes) if agree(own, earlier) else ()
    return (*kept, *own)


def usual_total(totals: Sequence[float]) -> float | None:
    """The median number of batches of the latest similar jobs, or None if their lengths differ widely."""
    return median(totals) if totals and max(totals) <= _MAX_LENGTH_RATIO * min(totals) else None
