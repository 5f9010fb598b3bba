"""Sizes the jobs whose `gpu:1` was routed. Each gets a whole GPU unless evidence shows that less will do."""

from collections import Counter
from functools import cache

from slurm_miso.daemon.control.gate import admission
from slurm_miso.daemon.control.learning import history
from slurm_miso.daemon.control.planning import budget, requirements
from slurm_miso.daemon.control.planning.view import RoutedSize, RoutedSizes
from slurm_miso.daemon.control.results import Event, Results
from slurm_miso.daemon.control.routing import evidence
from slurm_miso.daemon.control.routing.evidence import Finding
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, job_number
from slurm_miso.model.snapshot import Floor
from slurm_miso.model.watched import RunEnd, kind_of

_Kind = tuple[int, str]


def size_jobs(tick: Tick) -> RoutedSizes:
    """The size of each such job that waits.

    A size on which no similar job has been timed is tried on one GPU's worth of jobs at most. If it is too slow,
    they have still taken no longer than they would have, one after another, on that GPU.
    """
    jobs = [job for job in tick.jobs.values() if job.ticket.asked_for_whole_gpu]
    if not jobs:
        return {}
    routed_sizes = {}
    findings = {kind: _finding(tick, job) for kind, job in {_kind(job): job for job in jobs}.items()}
    unready = cache(lambda partitions: _node_that_cannot_rerun(tick, partitions))
    on_trial = Counter(_kind(job) for job in jobs if _share_held(tick, job) < findings[_kind(job)].timed_share)
    for job in sorted((job for job in jobs if job.waiting), key=_in_turn):
        found = findings[_kind(job)]
        if why := _why_whole(tick, job) or found.why_whole or unready(job.partitions):
            routed_sizes[job.id] = RoutedSize(Floor(sm_share=1.0), f"it gets a whole GPU, since {why}")
            continue
        floor = Floor(found.memory_mib, sm_share=max(found.sm_share, _least_share_in_time(tick, job)))
        sizes = [(model.share(it), it.max_count) for model in tick.models if (it := floor.smallest(model))]
        share, room = min(sizes, default=(1.0, 0))
        if share >= 1:
            why = "similar jobs need its memory or its speed"
            if Floor(found.memory_mib, sm_share=found.sm_share) != floor:
                why = "on a slice its time limit would have to exceed the site's, or similar jobs need the GPU"
            routed_sizes[job.id] = RoutedSize(Floor(sm_share=1.0), f"it gets a whole GPU, since {why}")
        elif share >= found.timed_share:
            routed_sizes[job.id] = RoutedSize(floor, "similar jobs have fitted a slice, and were fast enough on it")
        elif on_trial[_kind(job)] < room:
            on_trial[_kind(job)] += not admission.stopped_by(tick, job)
            routed_sizes[job.id] = RoutedSize(floor, "similar jobs would have fitted a slice, so it is timed on one")
        else:
            timed = Floor(floor.memory_mib, sm_share=found.timed_share)
            routed_sizes[job.id] = RoutedSize(timed, "similar jobs are being timed on a smaller slice")
    return routed_sizes


def _kind(job: SlurmJob) -> _Kind:
    return job.uid, job.ticket.similar_digest


def _in_turn(job: SlurmJob) -> tuple[int, tuple[int, int]]:
    return job.ticket.since, job_number(job.id)


def _finding(tick: Tick, job: SlurmJob) -> Finding:
    use = tick.input.usual_use.get((job.uid, kind_of(job.ticket.name)))
    return evidence.finding(history.evidence_of(tick, job), use, tick.config.max_slowdown)


def _share_held(tick: Tick, job: SlurmJob) -> float:
    model = tick.model_of(job.place)
    return model.share(job.place.slice_profile(model)) if job.place and model else 1.0


def _why_whole(tick: Tick, job: SlurmJob) -> str:
    if not (job.batch and job.requeue):
        return "it could not be run again if a slice were too small"
    return "it has been requeued" if tick.restarts(job) else ""


def _least_share_in_time(tick: Tick, job: SlurmJob) -> float:
    cap_s = budget.max_time_s(job, tick.input.cluster.max_time_s)
    return budget.least_sm_share(job, requirements.time_left_s(tick, job), cap_s)


def _node_that_cannot_rerun(tick: Tick, partitions: tuple[str, ...]) -> str:
    """Only this release's plugin runs a job again, and a node that has been watched has this release."""
    for name in tick.input.nodes:
        node = tick.input.cluster.nodes.get(name)
        is_open = node and node.usable and not node.partitions.isdisjoint(partitions)
        if is_open and name not in tick.input.watched_nodes:
            return f"the service slurm-miso-watch has never run on {name}"
    return ""


def log_reruns(tick: Tick) -> Results:
    for run in tick.input.watched_runs:
        job = tick.jobs.get(run.job_id)
        if (
            job
            and job.ticket.asked_for_whole_gpu
            and run.end is RunEnd.OUT_OF_MEMORY
            and _kind(job) == (run.uid, run.routed_kind)
            and job.run <= run.run + 1
        ):
            yield Event(job, f"The job ran out of GPU memory on {run.profile}, and is run again on a whole GPU")
