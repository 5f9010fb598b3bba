"""Fast enough: the sizes on which a kind is known to take at most `max_slowdown` times as long, and the next to try."""

import math
from collections import defaultdict
from statistics import fmean

from msgspec import Struct

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.snapshot import Floor, Rate
from slurm_miso.policies.routing.proved import WATCHED_JOBS, Proof
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.policies.speed.fit import worst_slowdown

# The first two are standard deviations of the log of the rate, between jobs on one size.
_LEAST_NOISE = 0.03
_MOST_NOISE = 0.25  # beyond this the jobs do different work, and one's rate says nothing of another's
_CONFIDENCE = 1.0  # in standard errors
_MOST_TRIALS = 4  # on one size; then the mean decides
_MORE_WORK = 1.5  # a job whose rate on a slice is so many times the highest on a whole GPU is not like the others
_REMEDY = "If a slower job would do, ask for a slice with --gres=mig."


class Sizes(Struct, frozen=True):
    """At least one is set."""

    proved: Profile | None  # the smallest that is fast enough
    trial: Profile | None  # the next smaller one, if it may be fast enough too


class _Speed(Struct, frozen=True):
    """Relative to a whole GPU's."""

    least: float
    most: float
    may_be_tried: bool = False


def fast_enough(proof: Proof, model: GpuModel, max_slowdown: float, prior: Prior) -> Sizes | Refusal:
    if job_id := _job_with_more_work(proof):
        return Refusal(Rule.FAST_ENOUGH, f"job {job_id} worked far harder than those of its kind that were watched")
    sizes = [it for it in reversed(model.profiles[:-1]) if it.memory_mib >= proof.memory_mib]
    use, needed = _highest_use(proof), 1 / max_slowdown
    speeds = _speeds_by_rate(proof, model, prior)
    proved, trial = None, None
    for size in sizes:
        speed = speeds.get(size.name)
        is_safe = use is not None and worst_slowdown(use, model.share(size)) <= max_slowdown
        was_run = any(run.profile == size.name and run.work_rate for run in proof.sliced)
        if speed and speed.most < needed and (was_run or not is_safe):
            break
        if is_safe or (speed and speed.least >= needed):
            proved, trial = size, None
        elif speed and speed.may_be_tried and proved == _next_larger(size, sizes):
            trial = size
    if proved or trial:
        return Sizes(proved, trial)
    return Refusal(Rule.FAST_ENOUGH, _why_not(sizes[0], speeds.get(sizes[0].name), use, max_slowdown), _REMEDY)


def _job_with_more_work(proof: Proof) -> str:
    """If the program has become heavier, its rate on a slice rises although the slice now slows it.

    The kind must then be watched on whole GPUs again.
    """
    highest = max((run.work_rate for run in proof.whole if run.work_rate), default=math.inf)
    watched_since_s = proof.whole[-WATCHED_JOBS].began_s
    recent = (run for run in proof.sliced if run.began_s > watched_since_s)
    return next((run.job_id for run in recent if run.work_rate and run.work_rate > _MORE_WORK * highest), "")


def _next_larger(size: Profile, largest_first: list[Profile]) -> Profile | None:
    position = largest_first.index(size)
    return largest_first[position - 1] if position else None


def _highest_use(proof: Proof) -> float | None:
    uses = [run.use for run in proof.whole if run.use is not None]
    return max(uses) if len(uses) >= WATCHED_JOBS else None


def _speeds_by_rate(proof: Proof, model: GpuModel, prior: Prior) -> dict[str, _Speed]:
    """By profile. Empty if the card gives no rate of work, or the kind has no steady one."""
    logs: defaultdict[str, list[float]] = defaultdict(list)
    for run in (*proof.whole, *proof.sliced):
        if run.work_rate:
            logs[run.profile or model.whole.name].append(math.log(run.work_rate))
    whole_count = len(logs.get(model.whole.name, ()))
    if whole_count < WATCHED_JOBS or (noise := _noise(list(logs.values()))) > _MOST_NOISE:
        return {}
    measured = (it for it in model.profiles if it.name in logs)
    rates = tuple(Rate(model.name, it.name, model.share(it), math.exp(fmean(logs[it.name]))) for it in measured)
    belief = prior.from_work(rates, Floor(proof.memory_mib), model)
    speeds = {}
    for size, expected, spread in zip(model.profiles, belief.speeds, belief.spread, strict=True):
        tried = sum(run.profile == size.name for run in proof.sliced)
        if count := len(logs.get(size.name, ())):
            error = _CONFIDENCE * noise * math.sqrt(1 / count + 1 / whole_count) if tried < _MOST_TRIALS else 0.0
            speeds[size.name] = _Speed(expected * math.exp(-error), expected * math.exp(error), may_be_tried=True)
        else:
            # A slice cannot do more work than its own multiprocessors do when they never rest.
            most = min(expected * math.exp(_CONFIDENCE * spread), model.share(size) / rates[-1].batches_per_s)
            speeds[size.name] = _Speed(0.0, most, may_be_tried=tried < _MOST_TRIALS)
    return speeds


def _noise(groups: list[list[float]]) -> float:
    """The standard deviation within the groups."""
    squares = 0.0
    for group in groups:
        mean = fmean(group)
        squares += sum((value - mean) ** 2 for value in group)
    return max(_LEAST_NOISE, math.sqrt(squares / sum(len(group) - 1 for group in groups)))


def _why_not(largest: Profile, speed: _Speed | None, use: float | None, max_slowdown: float) -> str:
    too_slow = f"more than {max_slowdown:g} times as long on {largest.name}, the largest slice"
    if speed and speed.most < 1 / max_slowdown:
        return f"by its rate of work, its kind takes {too_slow}"
    if use is None:
        return "neither the rate of work of its kind nor its use of the GPU is known"
    return f"its kind keeps a GPU {use:.0%} busy and gives no steady rate of work, so it could take {too_slow}"
