"""Turns the records of any trace into the jobs of a site."""

from dataclasses import replace

from slurm_miso.simulator.assumptions import Assumptions, assume, whole_gpu_reason
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.jobs import with_named_workloads
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site.description import SiteJob
from slurm_miso.simulator.workload import Workload

_LIMIT_FACTOR, _LEAST_LIMIT_S = 2.0, 3600.0
ASSUMED_LIMITS = "A job with no recorded time limit is assumed to ask for twice its length, and at least an hour."


def site_jobs(workload: Workload, setup: Setup, assumptions: Assumptions | None = None) -> tuple[Setup, list[SiteJob]]:
    """Also returns the setup with the curves that the jobs use. Jobs of a trace that names no curves draw theirs."""
    records = list(workload.records)
    if workload.names_curves:
        named = [it for it in records if it.gpus == 1 and it.workload]
        on_slices = with_named_workloads(workload.path, named, setup.curves, setup.model)
    else:
        singles = [it for it in records if not whole_gpu_reason(it, setup.model)]
        on_slices, curves = assume(singles, setup.curves, setup.model, assumptions or Assumptions(), setup.seed)
        setup = replace(setup, curves=curves)
    by_id = {job.id: job for job in on_slices}
    jobs = []
    for record in records:
        job = by_id.get(record.id)
        duration_s, curve = (job.duration_s, job.workload) if job else (record.duration_s, "")
        jobs.append(
            SiteJob(record.id, record.submit_s, duration_s, record.gpus, _limit_s(record), curve, kind=record.kind)
        )
    return setup, jobs


def _limit_s(record: TraceRecord) -> float:
    return record.limit_s or max(_LIMIT_FACTOR * record.duration_s, _LEAST_LIMIT_S)
