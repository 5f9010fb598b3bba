"""Adds what `slurm-miso watch` measured to the jobs of an accounting history."""

from collections import defaultdict
from collections.abc import Sequence

from slurm_miso.model.watched import WatchedRun
from slurm_miso.model.words import counted
from slurm_miso.policies.routing.kept import kept
from slurm_miso.policies.routing.repeatable import repeatable
from slurm_miso.simulator.traces.records import History, TraceRecord

_ZONE_S = 15 * 3600.0  # sacct prints local times with no zone, and a node records Unix time
_REQUEUE_GAP_S = 30 * 86400.0
_LEAST_SAMPLES, _LEAST_COVERED = 3, 0.5  # a job that was seen for less may have had its peak unseen


def add_watched(history: History, runs: Sequence[WatchedRun]) -> int:
    """Changes the history's records in place, and notes and returns how many of them gained measurements."""
    by_id: defaultdict[str, list[TraceRecord]] = defaultdict(list)
    singles = [job for job in history.records if job.gpus == 1]
    for job in singles:
        by_id[job.id.rpartition(":")[2]].append(job)
    matched: dict[int, tuple[TraceRecord, list[WatchedRun]]] = {}
    for run in runs:
        if owner := _job_of(run, by_id.get(run.job_id) or by_id.get(run.raw_id, ())):
            matched.setdefault(id(owner), (owner, []))[1].append(run)
    count = sum(_measure(job, own) for job, own in matched.values())
    note = f"Watched records give the memory and use of {count:,} of {counted(len(singles), 'one-GPU job')}."
    if matched:
        for job in singles:
            job.may_route = False
        routable = sum(_add_kind(job, own[0]) for job, own in matched.values())
        note += f" Routing is replayed for the {routable:,} whose scripts and requests allow it."
    if short := len(matched) - count:
        note += f" Another {short:,} had too few samples, or less than half of the run watched."
    if not matched:
        note += " No record has the id and the date of a job here: export the same cluster and period."
    history.notes.append(note)
    return count


def _job_of(run: WatchedRun, same_id: Sequence[TraceRecord]) -> TraceRecord | None:
    """Ids wrap round, and two clusters may use the same one, so the time must fit too, and if need be the name."""
    jobs = [
        job
        for job in same_id
        if -_ZONE_S
        <= run.began_s - job.submit_s
        <= (job.wait_s or 0) + job.duration_s + _ZONE_S + _REQUEUE_GAP_S * (run.run > 0)
    ]
    if len(jobs) > 1:
        jobs = [job for job in jobs if job.name and run.name.startswith(job.name)]
    return jobs[0] if len(jobs) == 1 else None


def _add_kind(job: TraceRecord, run: WatchedRun) -> bool:
    """Only for a job that passes the rules which need no evidence."""
    refusal = kept(run.script, run.whole_gpu_options) or repeatable(
        run.script, is_batch=run.is_batch, may_requeue=run.may_requeue, restarts=run.run
    )
    if refusal or run.needs_whole_gpu or not run.job_kind.digest or job.slice or not job.memory_mib:
        return False
    job.kind, job.numbers = f"{run.uid} {run.job_kind.digest}", run.job_kind.numbers
    return True


def _measure(job: TraceRecord, runs: Sequence[WatchedRun]) -> bool:
    job.gpu_type = job.gpu_type or runs[-1].gpu.lower()
    if sum(run.samples for run in runs) < _LEAST_SAMPLES:
        return False
    if sum(run.elapsed_s for run in runs) < _LEAST_COVERED * job.duration_s:
        return False
    job.memory_mib = max(job.memory_mib or 0.0, *(run.peak_mib for run in runs))
    if timed := [(run.use, run.elapsed_s) for run in runs if run.use is not None and run.elapsed_s]:
        job.mean_use = sum(use * seconds for use, seconds in timed) / sum(seconds for _, seconds in timed)
    return True
