"""Tells which jobs of a history are of one kind, for routing. The daemon reads their scripts, which no history has."""

import math
from collections.abc import Sequence
from enum import StrEnum
from functools import cache

from slurm_miso.model.job_kind import job_kind
from slurm_miso.simulator.traces.records import TraceRecord

_BURST_GAP_S = 60.0


class Kinds(StrEnum):
    """Where the kinds come from, as a note for the user."""

    RECORDED = "Each job has the kind that its record gives."
    NAMES = (
        "A user's jobs are taken to be of one kind if their names differ only in numbers, and each batch script to be "
        "safe to run again. The daemon also reads the scripts, so it may route fewer jobs."
    )
    WORKLOADS = "The history has no job names, so the jobs of one workload are assumed to be of one kind."
    BURSTS = (
        "The history has no job names, so one-GPU jobs that were submitted within a minute of each other are assumed "
        "to be of one kind."
    )


def add_kinds(records: Sequence[TraceRecord]) -> Kinds:
    """Changes the records in place. They must be in order of submission."""
    if any(job.kind for job in records):
        return Kinds.RECORDED
    singles = [job for job in records if job.gpus == 1 and job.may_route and not job.slice]
    if any(job.name for job in records):
        kind_of = cache(lambda name: job_kind([name]))
        for job in singles:
            job.kind, job.numbers = f"{job.user} {kind_of(job.name).digest}", kind_of(job.name).numbers
        return Kinds.NAMES
    if any(job.workload for job in records):
        for job in singles:
            job.kind = job.workload
        return Kinds.WORKLOADS
    latest: dict[tuple[str, str], TraceRecord] = {}
    for job in singles:
        before = latest.get((job.user, job.partition))
        gap_s = job.submit_s - before.submit_s if before else math.inf
        job.kind = before.kind if before and gap_s <= _BURST_GAP_S else f"from {job.id}"
        latest[job.user, job.partition] = job
    return Kinds.BURSTS
