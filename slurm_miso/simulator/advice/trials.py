"""Replays a site once, with some of its GPUs reserved for the jobs that could use a slice."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from slurm_miso.model.plan import Rules
from slurm_miso.simulator.advice.site import SiteWorkload, gpus_held
from slurm_miso.simulator.assumptions import Assumptions, assume
from slurm_miso.simulator.experiment import Setup, simulate
from slurm_miso.simulator.published.choice import system_named
from slurm_miso.simulator.published.loop import replay
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.schedule import PlotData, Schedule, plot_data_of, schedule_on_slices, schedule_on_whole_gpus
from slurm_miso.simulator.traces.clusters import cluster_of
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.workload import faster

AS_TODAY, STATIC, ADAPTIVE = "as today", "static", "adaptive"
_UNITS = 28  # units in one GPU, so that both sevenths and quarters are whole numbers


@dataclass(frozen=True)
class Scenario:
    name: str
    assumptions: Assumptions
    checkpointing: float  # the share of jobs that can be resized


@dataclass(frozen=True)
class Replay:
    site: SiteWorkload
    setup: Setup
    scenario: Scenario
    policy: str = AS_TODAY  # the policy of the reserved GPUs
    mig_gpus: int = 0
    layout: tuple[int, ...] = ()
    load: float = 1.0


@dataclass(frozen=True)
class ReplayResult:
    mean_wait_s: float
    mean_jct_s: float
    p99_jct_s: float
    gpu_hours: float
    plot_data: PlotData


def run_replay(case: Replay) -> ReplayResult | None:
    """Returns None if no job would use the reserved GPUs, or if some other job would not fit the remaining ones."""
    site, jobs = case.site, faster(case.site.replayed, case.load)
    small = [job for job in jobs if case.mig_gpus and not site.whole_gpu_reason(job)]
    setup = case.setup
    on_slices, curves = assume(small, setup.curves, site.model, case.scenario.assumptions, setup.seed)
    if case.policy == STATIC:
        largest = next(it for it in site.model.profiles if it.compute == max(case.layout))
        on_slices = [job for job in on_slices if curves[job.workload].floor.admits(site.model, largest)]
    taken = {job.id for job in on_slices}
    rest = [job for job in jobs if job.id not in taken]
    if (case.mig_gpus and not taken) or any(gpus_held(job) > site.gpus - case.mig_gpus for job in rest):
        return None
    schedule = _as_today(rest, site.gpus - case.mig_gpus)
    if case.policy == AS_TODAY:
        schedule = _as_today(small, case.mig_gpus).beside(schedule)
    else:
        setup = replace(
            setup,
            gpus=case.mig_gpus,
            curves=curves,
            rules=Rules(static_layout=case.layout),
            pinned_share=1 - case.scenario.checkpointing,
        )
        schedule = schedule_on_slices(setup, on_slices, simulate(setup, case.policy, on_slices)).beside(schedule)
    scored = sorted((it for it in schedule.job_times if it.id in site.scored), key=lambda it: it.submit_s)
    jct_s = [it.end_s - it.submit_s for it in scored]
    return ReplayResult(
        mean_wait_s=float(np.mean([it.start_s - it.submit_s for it in scored])),
        mean_jct_s=float(np.mean(jct_s)),
        p99_jct_s=float(np.percentile(jct_s, 99)),
        gpu_hours=sum(it.gpu_seconds for it in scored) / 3600,
        plot_data=plot_data_of(schedule, scored),
    )


def _as_today(jobs: Sequence[TraceRecord], gpus: int) -> Schedule:
    """Replays first come, first served with backfill. Each job gets the slice or GPUs that it had in the history."""
    if not jobs:
        return Schedule(gpus, [], [], [])
    units = _UNITS if any(job.slice for job in jobs) else 1
    settings = SystemSettings(cluster_of(gpus * units))
    in_units = (structs.replace(job, gpus=math.ceil(gpus_held(job) * units - 1e-9)) for job in jobs)
    log = replay(system_named("tiresias:fjf").scheduler(settings), in_units)
    return schedule_on_whole_gpus(log, settings.cluster, units)
