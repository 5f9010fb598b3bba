"""Turns the records of any trace into the jobs of a site."""

import math
from collections.abc import Sequence
from dataclasses import replace

from slurm_miso.simulator.assumptions import Assumptions, assume, implied_use, use_at_most, whole_gpu_reason
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.jobs import with_named_workloads
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site.description import Site, SiteJob
from slurm_miso.simulator.whole_site.node_use import Resources
from slurm_miso.simulator.workload import Workload

_LIMIT_FACTOR, _LEAST_LIMIT_S = 2.0, 3600.0
ASSUMED_LIMITS = "A job with no recorded time limit is assumed to ask for twice its length, and at least an hour."


def site_jobs(workload: Workload, setup: Setup, assumptions: Assumptions | None = None) -> tuple[Setup, list[SiteJob]]:
    """Also returns the setup with the curves that the jobs use. Jobs of a trace that names no curves draw theirs."""
    site, jobs = on_site(Site(setup), workload, assumptions)
    return site.setup, jobs


def on_site(site: Site, workload: Workload, assumptions: Assumptions | None = None) -> tuple[Site, list[SiteJob]]:
    """As `site_jobs`, with the CPUs and RAM that the site counts and with what its router would learn."""
    records, setup = list(workload.records), site.setup
    if workload.names_curves:
        named = [it for it in records if it.gpus == 1 and it.workload]
        on_slices = with_named_workloads(workload.path, named, setup.curves, setup.model)
    else:
        # The router cannot tell beforehand that one job of a kind needs a whole GPU.
        singles = [it for it in records if (site.routes and it.kind) or not whole_gpu_reason(it, setup.model)]
        on_slices, curves = assume(singles, setup.curves, setup.model, assumptions or Assumptions(), setup.seed)
        site = replace(site, setup=replace(setup, curves=curves))
    by_id = {job.id: job for job in on_slices}
    jobs = []
    for record in records:
        job = SiteJob(record.id, record.submit_s, record.duration_s, record.gpus, limit_s(record))
        if traced := by_id.get(record.id):
            job = replace(job, duration_s=traced.duration_s, workload=traced.workload)
        if traced and site.routes:
            job = _as_routing_sees(job, record, site)
        jobs.append(replace(job, needs=_needs(record, site)) if record.cpus or record.ram_mib else job)
    return site, jobs


def notes_on_limits(records: Sequence[TraceRecord]) -> list[str]:
    return [ASSUMED_LIMITS] if any(job.limit_s is None for job in records) else []


def limit_s(record: TraceRecord) -> float:
    return record.limit_s or max(_LIMIT_FACTOR * record.duration_s, _LEAST_LIMIT_S)


def _needs(record: TraceRecord, site: Site) -> Resources:
    """A job may run on fewer nodes than it did, and can then have no more than they do."""
    _, nodes = site.shape(record.gpus)
    return Resources(
        cpus=min(math.ceil(record.cpus / nodes), site.node_size.cpus),
        ram_mib=min(math.ceil(record.ram_mib / nodes), site.node_size.ram_mib),
    )


def _as_routing_sees(job: SiteJob, record: TraceRecord, site: Site) -> SiteJob:
    use = use_at_most(record) if record.mean_use is None else record.mean_use
    if use is None and not site.gives_work_rate:
        use = implied_use(site.setup.curves[job.workload])
    return replace(
        job,
        kind=record.kind,
        numbers=record.numbers,
        peak_mib=math.ceil(record.memory_mib) if record.memory_mib else None,
        use=use,
        fails=record.has_failed,
        asks_for_slice=bool(record.slice),
    )
