"""Adds what a node has seen of a job to the evidence of its kind."""

from msgspec.structs import replace

from slurm_miso.model.history import Evidence, SeenRun
from slurm_miso.model.watched import RunEnd, WatchedRun

WATCH_S = 300.0  # a job that is still running counts from this age
_MIN_SAMPLES = 2
_WHOLE_RUNS_KEPT = 32
_SLICE_RUNS_KEPT = 12  # on each size


def with_run(evidence: Evidence, run: WatchedRun) -> Evidence:
    """A later record of a job takes the place of an earlier one, so adding a run twice changes nothing.

    A run on a slice must be on one that routing chose.
    """
    if run.needs_whole_gpu and not evidence.needs_whole_gpu:
        evidence = replace(evidence, needs_whole_gpu=f"job {run.job_id} used {run.needs_whole_gpu}")
    if run.profile and run.end in (RunEnd.FAILED, RunEnd.OUT_OF_MEMORY):
        return with_failure(evidence, run.job_id)
    if not _is_telling(run):
        return evidence
    seen = SeenRun(
        job_id=run.job_id,
        began_s=run.began_s,
        gpu=run.gpu,
        profile=run.profile,
        numbers=tuple(number.value for number in run.job_kind.numbers),
        limit_s=run.limit_s,
        peak_mib=run.peak_mib,
        use=run.use,
        work_rate=run.work_rate,
        elapsed_s=run.elapsed_s,
        has_ended=run.end is RunEnd.COMPLETED,
    )
    return replace(evidence, peak_mib=max(evidence.peak_mib, run.peak_mib), watched=_with_seen(evidence.watched, seen))


def with_failure(evidence: Evidence, job_id: str) -> Evidence:
    """For a job that failed on a slice of our choosing, or showed a sign of having met its memory."""
    return replace(evidence, outgrown_by=evidence.outgrown_by or job_id)


def _is_telling(run: WatchedRun) -> bool:
    """A job that never reached its work, or was not seen in full, may need more than its record says."""
    if run.end is RunEnd.RUNNING and run.elapsed_s < WATCH_S:
        return False
    if run.end is RunEnd.FAILED or run.is_partial:
        return False
    if not run.profile and run.needs_whole_gpu is None:
        return False
    return run.supports_mig and run.samples >= _MIN_SAMPLES and run.peak_mib > 0


def _with_seen(runs: tuple[SeenRun, ...], new: SeenRun) -> tuple[SeenRun, ...]:
    earlier = next((run for run in runs if run.job_id == new.job_id), None)
    if earlier and (earlier.began_s, earlier.elapsed_s) > (new.began_s, new.elapsed_s):
        return runs
    if earlier:
        new = replace(new, peak_mib=max(new.peak_mib, earlier.peak_mib))
    ordered = sorted([*(run for run in runs if run is not earlier), new], key=lambda run: (run.began_s, run.job_id))
    same_size = [run.job_id for run in ordered if (run.gpu, run.profile) == (new.gpu, new.profile)]
    dropped = same_size[: -(_SLICE_RUNS_KEPT if new.profile else _WHOLE_RUNS_KEPT)]
    return tuple(run for run in ordered if run.job_id not in dropped)
