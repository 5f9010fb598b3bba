"""Records each job's rate at each MPS cap, and predicts its speed on slices once every cap has been measured."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import MpsSample
from slurm_miso.model.messages import Phase
from slurm_miso.policies.speed import predictor


def sample(tick: Tick) -> Results:
    mixes: defaultdict[tuple[Place, int], list[SlurmJob]] = defaultdict(list)
    for job in tick.jobs.values():
        if (place := job.place) and place.shared:
            mixes[place.slice, place.cap].append(job)
    moving = {leg.job_id for leg in tick.legs}
    for (_, cap), jobs in mixes.items():
        if cap in predictor.CAPS and not any(job.id in moving or is_sampled(tick, job) for job in jobs):
            yield from _record_samples(tick, sorted(jobs, key=lambda job: job.id), cap)


def is_sampled(tick: Tick, job: SlurmJob) -> bool:
    return any(it.run == job.run for it in tick.record(job).knowledge.samples)


def _record_samples(tick: Tick, jobs: Sequence[SlurmJob], cap: int) -> Results:
    """Samples all jobs at once, because each job's rate depends on the others running too."""
    rates = [_steady_rate(tick, job) for job in jobs]
    if not all(rates):
        return
    mix = tuple(job.id for job in jobs)
    knowledge = []
    for job, rate in zip(jobs, rates, strict=True):
        known = tick.record(job).knowledge
        others = (it for it in known.samples if it.mix == mix and it.cap != cap)
        knowledge.append(replace(known, samples=(*others, MpsSample(job.run, cap, mix, rate))))
        yield amend(job, knowledge=knowledge[-1])
    by_cap = [{it.cap: it.batches_per_s for it in known.samples} for known in knowledge]
    if all(len(own) == len(predictor.CAPS) for own in by_cap):
        predicted = predictor.shipped()(1 / np.array([[own[cap] for cap in predictor.CAPS] for own in by_cap]))
        for job, known, times in zip(jobs, knowledge, predicted.round(4).tolist(), strict=True):
            yield amend(job, knowledge=replace(known, predicted=tuple(times)))
            speeds = (f"{times[0] / time:.0%} on {size}g" for size, time in zip(predictor.SIZES, times, strict=True))
            yield Event(job, f"The job's MPS profile predicts these speeds: {', '.join(speeds)}")


def _steady_rate(tick: Tick, job: SlurmJob) -> float:
    report = tick.report(job) if job.state is State.RUNNING else None
    if report and report.under_mps and report.phase is Phase.RUNNING and report.rate_s >= tick.config.measure_s:
        return report.rate or 0.0
    return 0.0
