"""Runs a site's jobs once, with its GPUs arranged as today, as a fixed split, or as one pool."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from slurm_miso.config import Config
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor
from slurm_miso.policies.speed import fit
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.simulator.advice.site import SiteWorkload
from slurm_miso.simulator.assumptions import Assumptions, use_at_most
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.schedule import PlotData, plot_data_of, schedule_of_site
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site import Site, SiteFigures, SiteJob, estimate_site, simulate_site, site_jobs
from slurm_miso.simulator.whole_site.description import PINNED_SHARE_OF_GPU, Resizable
from slurm_miso.simulator.workload import Workload

Method = Literal["replay", "estimate"]


@dataclass(frozen=True)
class Arrangement:
    sharing: Literal["today", "split", "pool"]
    site: Site
    jobs: Sequence[SiteJob]
    method: Method = "estimate"
    load: float = 1.0  # multiplies the rate of arrivals
    wants_plots: bool = False  # only a replay has any
    # By job id, the workload that routing leaves a job with if it cannot be resized. An empty one is a whole GPU.
    routed: Mapping[str, str] = field(default_factory=dict)

    def jobs_as_run(self) -> list[SiteJob]:
        jobs = []
        for position, job in enumerate(self.jobs):
            if job.workload and job.id in self.routed and not self.site.is_resizable(job, position):
                job = replace(job, workload=self.routed[job.id])
            jobs.append(job if self.load == 1 else replace(job, submit_s=job.submit_s / self.load))
        return jobs

    def split(self, dedicated: int, resizable: Resizable) -> "Arrangement":
        site = replace(self.site, sharing="split", dedicated=dedicated, resizable=resizable)
        return replace(self, sharing="split", site=site)

    def with_resizable(self, resizable: Resizable) -> "Arrangement":
        return replace(self, site=replace(self.site, resizable=resizable))

    @property
    def is_exact(self) -> bool:
        """Without slices there is no planner, and the estimate runs the same queue as the replay."""
        return self.method == "replay" or self.site.sharing == "backfill"


@dataclass(frozen=True)
class ArrangementResult:
    figures: SiteFigures
    plot_data: PlotData | None = None


def run_arrangement(case: Arrangement) -> ArrangementResult:
    jobs = case.jobs_as_run()
    if case.method == "estimate":
        return ArrangementResult(estimate_site(case.site, jobs))
    replayed = simulate_site(case.site, jobs)
    if not case.wants_plots:
        return ArrangementResult(replayed.figures)
    schedule = schedule_of_site(case.site, jobs, replayed.segments)
    scored = [times for times, job in zip(schedule.job_times, jobs, strict=True) if job.is_scored]
    return ArrangementResult(replayed.figures, plot_data_of(schedule, scored))


def as_pool(workload: SiteWorkload, setup: Setup, assumptions: Assumptions | None = None) -> Arrangement:
    """One pool, in which half of the one-GPU jobs can be resized."""
    records = workload.replayed
    setup, jobs = site_jobs(Workload(workload.path, records, workload.has_curves_in(setup.curves)), setup, assumptions)
    floors: dict[str, Floor] = {}
    for position, (record, job) in enumerate(zip(records, jobs, strict=True)):
        if job.workload and workload.whole_gpu_reason(record):
            job = jobs[position] = replace(job, workload="", duration_s=record.duration_s)
        if job.id not in workload.scored:
            jobs[position] = replace(job, is_scored=False)
        if job.workload and job.workload not in floors and (floor := _proven_floor(record, setup, job.workload)):
            floors[job.workload] = floor
    routed, curves = _as_routed(records, setup.model)
    floors |= {name: curve.floor for name, curve in curves.items()}
    setup = replace(setup, curves={**setup.curves, **curves})
    site = Site(setup, "pool", "half", gpus_per_node=workload.gpus_per_node, pinned_floors=floors)
    return Arrangement("pool", site, jobs, routed=routed)


def _as_routed(records: Sequence[TraceRecord], model: GpuModel) -> tuple[dict[str, str], dict[str, Curve]]:
    """A routed job has the size and the worst speed that `slurm-miso watched` counts on."""
    shares = tuple(map(model.share, model.profiles))
    routed, curves = dict[str, str](), dict[str, Curve]()
    for record in records:
        if record.slice or record.routed_share is None:
            continue
        routed[record.id] = ""
        if record.routed_share < 1 and record.mean_use is not None:
            use = math.ceil(record.mean_use * 100) / 100
            name = routed[record.id] = f"routed to {record.routed_share:.3f} at {use:.0%}"
            speeds = tuple(1 / fit.worst_slowdown(use, share) for share in shares)
            curves[name] = Curve(shares, speeds, 1.0, Floor(sm_share=record.routed_share))
    return routed, curves


def as_today(workload: SiteWorkload, pool: Arrangement) -> Arrangement:
    """Each job has what it had in the history. So one that had a slice is pinned to a slice of that size."""
    if not any(it.slice for it in workload.replayed):
        return Arrangement("today", replace(pool.site, sharing="backfill"), pool.jobs)
    pairs = zip(workload.replayed, pool.jobs, strict=True)
    jobs = [job if record.slice else replace(job, workload="") for record, job in pairs]
    setup = replace(pool.site.setup, rules=replace(pool.site.setup.rules, pinned_may_grow=False))
    return Arrangement("today", replace(pool.site, setup=setup, resizable="none"), jobs)


def _proven_floor(record: TraceRecord, setup: Setup, curve: str) -> Floor | None:
    """What a pinned job needs, if records show that it is less than the default."""
    if record.slice:
        return setup.curves[curve].floor
    if record.memory_mib is None or not (use := use_at_most(record)):
        return None
    sm_share = fit.least_sm_share(use, Config(spool="/").max_slowdown)
    floor = Floor(setup.curves[curve].floor.memory_mib, sm_share=sm_share)
    size = floor.smallest(setup.model)
    return floor if size and fit.fraction_taken(setup.model, size) < PINNED_SHARE_OF_GPU else None
