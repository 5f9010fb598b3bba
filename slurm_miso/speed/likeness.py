"""When the rates of earlier jobs may stand for a job's own."""

from collections.abc import Sequence
from statistics import median

from slurm_miso.model.snapshot import Rate

_UNLIKE = 1.3  # the factor beyond which two rates are not of the same work
# A slice can be slower than its share of the multiprocessors suggests: by 1.21 at worst, in MISO's measurements.
SLOWDOWN_MARGIN = 1.25
TOTALS_KEPT = 5
_SAME_LENGTH = 2.0


def agree(own: Sequence[Rate], earlier: Sequence[Rate]) -> bool:
    """Whether one speed curve could pass through both."""
    for pair in ((one, other) for one in own for other in earlier if one.model == other.model):
        small, large = sorted(pair, key=lambda rate: rate.sm_share)
        most = large.sm_share / small.sm_share * SLOWDOWN_MARGIN if large.sm_share > small.sm_share else 1.0
        if not 1 / _UNLIKE <= large.batches_per_s / small.batches_per_s <= most * _UNLIKE:
            return False
    return True


def merged(own: Sequence[Rate], earlier: Sequence[Rate]) -> tuple[Rate, ...]:
    """The job's own rates last, and before them the earlier ones on other sizes, unless it is unlike them."""
    sizes = {(rate.model, rate.profile) for rate in own}
    kept = (rate for rate in earlier if (rate.model, rate.profile) not in sizes) if agree(own, earlier) else ()
    return (*kept, *own)


def usual_total(totals: Sequence[float]) -> float | None:
    """None unless the latest jobs were about equally long."""
    return median(totals) if totals and max(totals) <= _SAME_LENGTH * min(totals) else None
