"""Writes Blox's five JSON output files."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec

from slurm_miso.simulator.published.loop import ClusterSample, GangJob, Log
from slurm_miso.simulator.published.settings import SystemSettings

_MAX_IDLE_ROUNDS = 10_000  # a longer period with no change is written as one round


def write_statistics(directory: Path, log: Log, scored: Sequence[GangJob], settings: SystemSettings) -> None:
    rounds = dict(_rounds(log.samples, settings.round_s))
    files = {
        "job_stats": {job.number: (job.submit_s, job.end_s) for job in scored},
        "responsiveness": {job.number: (job.submit_s, job.start_s + settings.round_s) for job in scored},
        "cluster_stats": {at: _cluster_stats(it, settings.cluster.gpus) for at, it in rounds.items()},
        "custom_metrics": {
            at: {"num_preemptions": it.preemptions - before}
            for (at, it), before in zip(rounds.items(), [0, *(it.preemptions for it in rounds.values())], strict=False)
        },
        "run_time_stats": {job.number: _final_record(job) for job in scored},
    }
    for name, value in files.items():
        (directory / f"{name}.json").write_bytes(msgspec.json.encode(value) + b"\n")


def _rounds(samples: Sequence[ClusterSample], round_s: float) -> Iterator[tuple[str, ClusterSample]]:
    """Yields a sample for every round. A round that the event loop skipped repeats the previous sample."""
    for sample, after in pairwise([*samples, samples[-1]]):
        count = round((after.time_s - sample.time_s) / round_s)
        for number in range(count if 0 < count <= _MAX_IDLE_ROUNDS else 1):
            yield f"{sample.time_s + number * round_s:.12g}", sample


def _cluster_stats(it: ClusterSample, gpus: int) -> dict[str, int]:
    admitted, wanted = it.extra
    return {
        "total_jobs": admitted,
        "jobs_in_queue": admitted - it.running,
        "jobs_running": it.running,
        "free_gpus": gpus - it.busy_gpus,
        "gpu_demand": wanted,
    }


def _final_record(job: GangJob) -> dict[str, object]:
    return {
        "job_id": job.record.id,
        "model": job.record.workload,
        "num_gpus": job.gpus,
        "submit_time": job.submit_s,
        "duration": job.work_s,
        "start_time": job.start_s,
        "end_time": job.end_s,
        "attained_service": job.ran_s,
        "preemptions": job.preemptions,
    }
