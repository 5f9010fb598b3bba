"""Assigns a speed curve and a memory need to trace jobs that were never measured on a slice."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.snapshot import Floor
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.policies.speed.fit import worst_slowdown
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.simulator.traces.records import TraceRecord

MULTI_GPU, FILLS_MEMORY, KEEPS_BUSY = "use several GPUs", "need a whole GPU's memory", "keep a whole GPU busy"
HAD_LARGEST_SLICE = "had the largest slice"
_MEMORY_MARGIN, _BUSY_UTILISATION = 1.1, 0.9
_HALF_GPU_SHARE = 3 / 7


@dataclass(frozen=True)
class Assumptions:
    # The third of the curves that lose most on a slice, all of them, or the third that lose least.
    curves: Literal["steep", "mixed", "flat"] = "mixed"
    # For a job with no recorded memory: half a GPU, or what the curve's workload needed.
    memory: Literal["half", "curve"] = "curve"


def whole_gpu_reason(job: TraceRecord, model: GpuModel) -> str:
    """The reason why a job cannot use a slice, or an empty string if it can."""
    if job.gpus > 1:
        return MULTI_GPU
    if _smallest_slice(job, model) == model.whole:
        return HAD_LARGEST_SLICE if job.slice and not job.slice.memory_gb else FILLS_MEMORY
    return KEEPS_BUSY if not job.slice and (job.mean_use or 0) >= _BUSY_UTILISATION else ""


def slice_of(job: TraceRecord, model: GpuModel) -> Profile:
    """The profile of `model` whose share of the compute is nearest to what the job had."""
    share = job.slice.share if job.slice else 1.0
    return min(model.profiles, key=lambda it: abs(it.compute / model.whole.compute - share))


def _smallest_slice(job: TraceRecord, model: GpuModel) -> Profile | None:
    if job.slice:
        return slice_of(job, model)
    if job.memory_mib is None:
        return None
    return next((it for it in model.profiles if it.memory_mib >= job.memory_mib * _MEMORY_MARGIN), model.whole)


def use_at_most(job: TraceRecord) -> float | None:
    """A bound on the job's average utilisation, rounded up to a tenth. A peak is one, unless it is nearly full."""
    use = job.utilisation if job.mean_use is None else job.mean_use
    if job.slice or use is None or use > _BUSY_UTILISATION:
        return None
    return max(1, math.ceil(use * 10 - 1e-9)) / 10


def implied_use(curve: Curve) -> float:
    """The least use of a whole GPU that can slow a job on slices as much as this curve does."""
    pairs = zip(curve.shares, curve.speeds, strict=True)
    uses = [(1 / speed - 1) / (1 / share - 1) for share, speed in pairs if share < 1]
    return min(1.0, max([0.0, *uses])) if uses else 1.0


def assume(
    records: Sequence[TraceRecord], known: Mapping[str, Curve], model: GpuModel, assumptions: Assumptions, seed: int
) -> tuple[list[TraceJob], dict[str, Curve]]:
    """Draws a curve from `known` for each kind, and for each job that has none.

    Returns the jobs in the order of `records`, and the curves that they use.
    """
    fitting = [name for name, curve in known.items() if curve.floor.admits(model, model.whole)] or list(known)
    speeds = {name: float(known[name].at(_HALF_GPU_SHARE)) for name in fitting}
    draw, jobs, curves = random.Random(seed), [], dict[str, Curve]()
    of_kind = cache(lambda kind: random.Random(f"{seed} {kind}").random())
    candidates = cache(lambda use: _candidates(speeds, use, assumptions))

    @cache
    def adapted(name: str, least: Profile | None, use: float | None) -> str:
        curve = known[name]
        if least:
            name, curve = f"{name} from {least.name}", replace(curve, floor=Floor(least.memory_mib, least.compute))
        elif assumptions.memory == "half":
            name, curve = f"{name} from half", replace(curve, floor=Floor(memory_share=0.5))
        if use:
            name, curve = f"{name} at {use:.0%}", _no_slower_than(curve, use, model)
        curves[name] = curve
        return name

    for record in records:
        use = use_at_most(record)
        names = candidates(None if record.mean_use is None else use)
        drawn = of_kind(record.kind) if record.kind else draw.random()
        name = adapted(names[int(drawn * len(names))], _smallest_slice(record, model), use)
        work_s = record.duration_s
        if record.slice:  # it would have been quicker on a whole GPU
            work_s *= float(curves[name].at(model.share(slice_of(record, model))))
        jobs.append(TraceJob(record.id, record.submit_s, work_s, name))
    return jobs, curves


def _no_slower_than(curve: Curve, use: float, model: GpuModel) -> Curve:
    """The time in which the GPU was idle does not grow on a slice."""
    shares = sorted({model.share(it) for it in model.profiles})
    speeds = (max(float(curve.at(share)), 1 / worst_slowdown(use, share)) for share in shares)
    return replace(curve, shares=tuple(shares), speeds=tuple(speeds))


def _candidates(speeds: Mapping[str, float], mean_use: float | None, assumptions: Assumptions) -> list[str]:
    names = list(speeds)
    if mean_use:
        # A job that keeps 43% of a GPU busy should run at full speed on 43% of it.
        implied = min(1.0, _HALF_GPU_SHARE / mean_use)
        names = _first_third(sorted(names, key=lambda name: abs(speeds[name] - implied)))
    names.sort(key=speeds.__getitem__, reverse=assumptions.curves == "flat")
    return names if assumptions.curves == "mixed" else _first_third(names)


def _first_third(names: list[str]) -> list[str]:
    return names[: max(1, len(names) // 3)]
