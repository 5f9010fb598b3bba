"""Of that kind: the job is a task of a watched array, or differs only in numbers that have varied without effect."""

import math
import re
from collections.abc import Collection

from slurm_miso.model.job_kind import Number
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.proved import Proof
from slurm_miso.policies.routing.refusal import Refusal, Rule

_PEAK_STEP_MIB = 2  # the driver hands out memory in pages of this size, so equal peaks may hide a smaller change
_REAL_RUN_MINUTES = 60
# These choose among equal amounts of work. Once one has varied, any value of it will do.
_NOT_A_SIZE = re.compile(
    r"(?:^|[-_.])(?:seed|lr|learning[-_]?rate|wd|weight[-_]?decay|momentum|dropout|fold|trial)$", re.IGNORECASE
)
_REMEDY = "Nothing need change: it is watched on a whole GPU, and later jobs like it can get a slice."


def of_that_kind(proof: Proof, job: Candidate) -> Refusal | None:
    runs = (*proof.whole, *proof.sliced)
    if job.array and any(run.array == job.array for run in runs):
        return None
    if any(len(run.numbers) != len(job.numbers) for run in runs):
        return Refusal(Rule.OF_THAT_KIND, "its numbers cannot be compared with those of the watched jobs", _REMEDY)
    for position, number in enumerate(job.numbers):
        watched = {run.numbers[position] for run in runs}
        name = f"the number after `{number.label}`" if number.label else "one of its numbers"
        if not _is_covered(number, watched, proof):
            return _refusal(name, number.value, watched)
    limits = {_minutes(run.limit_s) for run in runs}
    if not _is_limit_covered(_minutes(job.limit_s), limits, proof):
        return _refusal("its time limit in minutes", _minutes(job.limit_s), limits)
    return None


def _is_limit_covered(limit: float, watched: Collection[float], proof: Proof) -> bool:
    """A limit takes no memory. Its range matters only in that short tests must not stand for a long run."""
    if len(watched) > 1 and max(watched) >= _REAL_RUN_MINUTES and limit < math.inf:
        return True
    return _is_covered(Number("", limit), watched, proof)


def _is_covered(number: Number, watched: Collection[float | str], proof: Proof) -> bool:
    if number.value in watched:
        return True
    if isinstance(number.value, str):  # a hash or a serial number
        return sum(isinstance(value, str) for value in watched) > 1
    finite = [value for value in watched if not isinstance(value, str) and value < math.inf]
    if len(finite) < 2:
        return False
    low, high = min(finite), max(finite)
    if low <= number.value <= high or _NOT_A_SIZE.search(number.label):
        return True
    # Suppose that this number caused all of the spread, and that memory grows with its square, as with a sequence's.
    widths = max(number.value - low, high - number.value) / (high - low)
    return widths <= math.sqrt(proof.tolerance_mib / max(proof.spread_mib, _PEAK_STEP_MIB))


def _minutes(limit_s: float | None) -> float:
    return math.inf if limit_s is None else limit_s / 60


def _refusal(name: str, value: float | str, watched: Collection[float | str]) -> Refusal:
    known = sorted(it for it in watched if not isinstance(it, str))
    if isinstance(value, str) or not known:
        return Refusal(Rule.OF_THAT_KIND, f"{name} is unlike that of the watched jobs of its kind", _REMEDY)
    if len(known) == 1:
        theirs = f"the watched jobs of its kind all had {_shown(known[0])}"
    else:
        theirs = f"the watched jobs of its kind had only {_shown(known[0])} to {_shown(known[-1])}"
    return Refusal(Rule.OF_THAT_KIND, f"{name} is {_shown(value)}, and {theirs}", _REMEDY)


def _shown(value: float) -> str:
    return "unlimited" if value == math.inf else f"{value:.12g}"
