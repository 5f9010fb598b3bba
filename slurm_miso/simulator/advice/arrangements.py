"""Replays one stretch of a site's jobs, with its GPUs arranged in one way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from slurm_miso.config import Config
from slurm_miso.model.snapshot import Floor
from slurm_miso.policies.speed import fit
from slurm_miso.simulator.advice.site import NO_MIG, SiteWorkload
from slurm_miso.simulator.advice.stretches import Stretch
from slurm_miso.simulator.assumptions import Assumptions, slice_of, use_at_most
from slurm_miso.simulator.cases import Result, run_site
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site import Site, SiteJob
from slurm_miso.simulator.whole_site.description import PINNED_SHARE_OF_GPU, Resizable
from slurm_miso.simulator.whole_site.inputs import on_site
from slurm_miso.simulator.whole_site.node_use import NOTHING
from slurm_miso.simulator.workload import Workload, faster

CAUTIOUS, HOPEFUL, AMPLE = "cautious", "hopeful", "ample CPUs and RAM"
_ASSUMPTIONS = {CAUTIOUS: Assumptions("steep", "half"), HOPEFUL: Assumptions("flat", "curve")}


@dataclass(frozen=True)
class Arrangement:
    # "static" cuts the dedicated GPUs once and for all, and "apart" does not cut them.
    sharing: Literal["today", "routed", "pool", "split", "static", "apart"]
    resizable: Resizable | None = None
    dedicated: int = 0
    layout: tuple[int, ...] = ()
    variant: str = ""  # other assumptions than the usual ones
    load: float = 1.0  # multiplies the rate of arrivals


@dataclass(frozen=True)
class Run:
    workload: SiteWorkload  # a worker needs none of its jobs
    setup: Setup
    stretch: Stretch
    arrangement: Arrangement
    wants_plots: bool = False


def replay(run: Run) -> Result | None:
    """None if some job could not run in this arrangement."""
    site, jobs = site_and_jobs(run)
    return run_site(site, jobs, wants_plots=run.wants_plots) if all(map(site.fits, jobs)) else None


def site_and_jobs(run: Run) -> tuple[Site, list[SiteJob]]:
    how, stretch, workload = run.arrangement, run.stretch, run.workload
    watched = stretch.watched if how.sharing == "routed" else ()
    records = faster([*watched, *stretch.warm_up, *stretch.scored], how.load)
    site, jobs = on_site(
        _site(run), Workload(workload.path, records, workload.names_curves), _ASSUMPTIONS.get(how.variant)
    )
    first_scored = len(records) - len(stretch.scored)
    for at, (record, job) in enumerate(zip(records, jobs, strict=True)):
        if not _may_have_a_slice(record, job, site, run):
            job = replace(job, workload="", duration_s=record.duration_s)
        jobs[at] = replace(job, is_scored=at >= first_scored)
    floors = _pinned_floors(records, jobs, site)
    earlier = [job for job in jobs[: len(watched)] if job.workload]
    return replace(site, pinned_floors=floors, watched=earlier), jobs[len(watched) :]


def _site(run: Run) -> Site:
    how, workload = run.arrangement, run.workload
    pool = Site(
        run.setup,
        resizable=how.resizable or "none",
        gpus_per_node=workload.gpus_per_node,
        node_size=NOTHING if how.variant == AMPLE else workload.node_size,
        gives_work_rate=workload.gives_work_rate,
    )
    split = replace(pool, sharing="split", dedicated=how.dedicated)
    match how.sharing:
        case "today" if not any(job.slice for job in (*run.stretch.warm_up, *run.stretch.scored)):
            return replace(pool, sharing="backfill")
        case "today" | "routed":
            return replace(pool, routes=True)
        case "pool":
            return pool
        case "split":
            return split
        case "apart":
            return replace(split, policy="whole")
        case "static":
            # Each job asks for the size that it needs, as a resizable one does. The policy moves none.
            setup = replace(run.setup, rules=replace(run.setup.rules, static_layout=how.layout))
            return replace(split, setup=setup, policy="static", resizable="all")


def _may_have_a_slice(record: TraceRecord, job: SiteJob, site: Site, run: Run) -> bool:
    how, model = run.arrangement, site.setup.model
    if not job.workload or run.workload.whole_gpu_reason(record) == NO_MIG:
        return False
    if how.sharing == "today":
        return bool(record.slice)
    if how.sharing == "static":
        largest = next(it for it in model.profiles if it.compute == max(how.layout))
        return site.setup.curves[job.workload].floor.admits(model, largest)
    return True


def _pinned_floors(records: Sequence[TraceRecord], jobs: Sequence[SiteJob], site: Site) -> dict[str, Floor]:
    """By curve, what a pinned job needs, where records show that it is less than the default."""
    model, floors = site.setup.model, {}
    for record, job in zip(records, jobs, strict=True):
        if not job.workload or job.workload in floors:
            continue
        own = site.setup.curves[job.workload].floor
        if record.slice and site.routes:  # it is unchanged, and so gets the size that it had
            floors[job.workload] = structs.replace(own, most_compute=slice_of(record, model).compute)
        elif record.slice:
            floors[job.workload] = own
        elif not site.routes and record.memory_mib is not None and (use := use_at_most(record)):
            floor = Floor(own.memory_mib, sm_share=fit.least_sm_share(use, Config.max_slowdown))
            size = floor.smallest(model)
            if size and fit.fraction_taken(model, size) < PINNED_SHARE_OF_GPU:
                floors[job.workload] = floor
    return floors
