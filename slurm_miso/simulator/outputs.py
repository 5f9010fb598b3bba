"""Writes the files of `simulate --out`: the schedule, a row for each job, and the files that MISO's code writes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from slurm_miso.policies.speed.curve import Vector
from slurm_miso.simulator.engine import Segment, SimulationResult
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.results import JOB_COLUMNS, summary_of, times_of, write_results
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.tables.rows import write_rows

_STEP_S, _PROGRESS_STEP_S = 10.0, 60.0  # MISO's control interval, and its interval for logging progress
_MAX_SAMPLES = 100_000
_SEGMENT_COLUMNS = ("job_id", "start_s", "end_s", "gpu", "profile", "slot", "kind", "mps")


def write_outputs(directory: Path, setup: Setup, jobs: Sequence[TraceJob], outcome: SimulationResult) -> None:
    of_job: defaultdict[str, list[Segment]] = defaultdict(list)
    for segment in outcome.segments:
        of_job[segment.job_id].append(segment)
    write_segments(directory / "segments.csv", outcome.segments)
    times = times_of(jobs, outcome.segments, outcome.restarts)
    write_results(directory, JOB_COLUMNS, times, summary_of(times, outcome.plan_s))
    files = _per_job(setup, jobs, of_job, outcome) | _series(setup, jobs, outcome)
    for name, value in files.items():
        (directory / f"{name}.json").write_bytes(msgspec.json.encode(value) + b"\n")


def write_segments(path: Path, segments: Sequence[Segment]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        write_rows(file, _SEGMENT_COLUMNS, map(_segment_row, sorted(segments, key=lambda it: it.start_s)))


def _segment_row(it: Segment) -> tuple[object, ...]:
    when = round(it.start_s, 6), round(it.end_s, 6)
    kind = "restart" if it.is_restart else "run"
    if it.has_failed:
        kind = "failed"
    return it.job_id, *when, it.place.gpu, it.place.profile, it.place.start, kind, int(it.place.shared)


def _per_job(
    setup: Setup, jobs: Sequence[TraceJob], of_job: Mapping[str, Sequence[Segment]], outcome: SimulationResult
) -> dict[str, object]:
    def averaged(values: Mapping[str, float]) -> dict[str, float]:
        return {**values, "average": sum(values.values()) / len(values)}

    shared = {job.id: [it for it in of_job[job.id] if it.place.shared and not it.is_restart] for job in jobs}
    return {
        "JCT": averaged({job.id: of_job[job.id][-1].end_s - job.submit_s for job in jobs}),
        "QT": averaged({job.id: of_job[job.id][0].start_s - job.submit_s for job in jobs}),
        "JRT": averaged({job.id: of_job[job.id][-1].end_s - of_job[job.id][0].start_s for job in jobs}),
        "migration": averaged({job.id: outcome.restarts[job.id] for job in jobs}),
        "completion": {job.id: round(_work_s(of_job[job.id]) / job.duration_s, 2) for job in jobs},
        "ckpt_dict": {job.id: int(of_job[job.id][-1].is_restart) for job in jobs},
        "ckpt_ovhd": {job.id: _overheads(of_job[job.id]) for job in jobs},
        "mps_spent_time": {job.id: sum(it.end_s - it.start_s for it in shared[job.id]) for job in jobs},
        "mps_compl_batch": {job.id: int(_work_s(shared[job.id]) / setup.curves[job.workload].step_s) for job in jobs},
    }


def _work_s(segments: Sequence[Segment]) -> float:
    return sum((it.end_s - it.start_s) * it.speed for it in segments)


def _overheads(own: Sequence[Segment]) -> list[float]:
    """The time from each checkpoint to the job's next batch."""
    working = [it for it in own if not it.is_restart]
    return [after.start_s - before.end_s for before, after in pairwise(working) if after.start_s > before.end_s]


def _series(setup: Setup, jobs: Sequence[TraceJob], outcome: SimulationResult) -> dict[str, object]:
    starts_s, ends_s, speeds = np.array([(it.start_s, it.end_s, it.speed) for it in outcome.segments]).T
    first_s = min(job.submit_s for job in jobs)
    span_s = float(ends_s.max()) - first_s
    edges_s = np.concatenate([starts_s, ends_s])
    order = np.argsort(edges_s, kind="stable")
    edges_s = edges_s[order]

    def level_after_edges(weights: ArrayLike) -> Vector:
        # Adding 0.0 turns -0.0 into 0.0.
        return np.asarray(np.concatenate([weights, np.negative(weights)])[order].cumsum().round(9) + 0.0)

    def times(step_s: float) -> Vector:
        step_s *= np.ceil(span_s / step_s / _MAX_SAMPLES)
        return np.arange(0, span_s + step_s, step_s)

    def sampled(weights: ArrayLike) -> list[float]:
        levels = np.append(0.0, level_after_edges(weights))
        return list(levels[np.searchsorted(edges_s, first_s + times(_STEP_S)[:-1], side="right")].tolist())

    durations_s = {job.id: job.duration_s for job in jobs}
    paces = speeds / [durations_s[it.job_id] for it in outcome.segments]
    done = np.append(0.0, (np.concatenate([paces, -paces])[order].cumsum()[:-1] * np.diff(edges_s)).cumsum())
    elapsed_s = times(_PROGRESS_STEP_S)
    progress = np.interp(first_s + elapsed_s, edges_s, done).round(4)
    return {
        "active_jobs_per_gpu": sampled(np.full(len(speeds), 1 / setup.gpus)),
        "overall_rate": [*sampled(speeds), span_s],
        "progress": dict(zip(map("{:.0f}".format, elapsed_s), progress.tolist(), strict=True)),
    }
