"""The CSV traces that were published with papers: Philly, Helios, Acme, Pollux, DeepBoot and Tiresias."""

from collections.abc import Iterable, Iterator
from typing import TextIO

from slurm_miso.simulator.traces.jobs import with_unique_ids
from slurm_miso.simulator.traces.records import MAX_GPUS, NEVER_RAN, NO_GPU, NOT_ENDED, History, TraceRecord
from slurm_miso.simulator.traces.scaling import scaling_of
from slurm_miso.tables.rows import Row, write_rows

_MAX_MODEL_SCALE = 1000
_NO_LENGTHS = "Training jobs have no recorded length: gpu_seconds leaves them out, and a replay assumes one."


def philly(rows: Iterable[Row], history: History) -> Iterator[TraceRecord]:
    """Philly's CSV has no job ids, so jobs are numbered by row. Identical rows are different jobs."""
    for number, row in enumerate(rows):
        if gpus := _gpus(row, "num_gpus", history):
            duration_s, partition = row.number("duration"), row.cells.get("cluster", "")
            yield TraceRecord(
                str(number), row.instant("timestamp"), duration_s, gpus, gpus * duration_s, partition=partition
            )


def helios_or_acme(rows: Iterable[Row], history: History) -> Iterator[TraceRecord]:
    """The `duration` column is not used, since in Acme's Kalos cluster it includes the wait."""
    for row in rows:
        if not (gpus := _gpus(row, "gpu_num", history)):
            continue
        if not row.cells.get("start_time"):
            history.skip(NEVER_RAN, row.line)
        elif not row.cells.get("end_time") or row.cells.get("state", "").upper() == "RUNNING":
            history.skip(NOT_ENDED, row.line)
        else:
            submit_s, start_s, end_s = map(row.instant, ("submit_time", "start_time", "end_time"))
            if end_s < start_s:
                history.skip("ends before it starts", row.line)
                continue
            yield TraceRecord(
                row.text("job_id"),
                submit_s,
                end_s - start_s,
                gpus,
                gpus * (end_s - start_s),
                wait_s=max(0.0, start_s - submit_s),
                partition=row.cells.get("vc", ""),
            )


def pollux_or_deepboot(rows: Iterable[Row], history: History) -> Iterator[TraceRecord]:
    for row in rows:
        application = row.text("application").lower()
        record = TraceRecord(row.text("name"), row.number("time"), 0.0, workload=application)
        if record.is_inference:
            record.duration_s = record.gpu_seconds = row.number("duration")
        elif gpus := _gpus(row, "num_replicas", history):
            record.gpus = gpus
            if not row.cells.get("duration") or row.signed("duration") == -1:
                scaling = scaling_of(application)
                record.duration_s = scaling.work_s / scaling.at(gpus)
                history.notes[:] = [_NO_LENGTHS]
            else:
                record.duration_s = row.number("duration")
                record.gpu_seconds = gpus * record.duration_s
        else:
            continue
        yield record


def tiresias(rows: Iterable[Row], history: History) -> Iterator[TraceRecord]:
    for row in with_unique_ids(rows):
        if gpus := _gpus(row, "num_gpu", history):
            duration_s = float(int(row.number("duration")))
            scale = row.whole("model_scale", positive=True) if row.cells.get("model_scale") else 1
            if scale > _MAX_MODEL_SCALE:
                raise row.problem(f"model_scale is {scale}, but can be at most {_MAX_MODEL_SCALE}.")
            yield TraceRecord(
                row.text("job_id"),
                row.number("submit_time"),
                duration_s,
                gpus,
                gpus * duration_s,
                workload=row.cells.get("model_name", "").lower(),
                model_scale=scale,
            )


def write_tiresias(file: TextIO, jobs: Iterable[TraceRecord]) -> None:
    rows = ((job.id, job.gpus, round(job.submit_s), job.workload, round(job.duration_s)) for job in jobs)
    write_rows(file, ("job_id", "num_gpu", "submit_time", "model_name", "duration"), rows)


def _gpus(row: Row, column: str, history: History) -> int:
    gpus = row.whole(column)
    if gpus > MAX_GPUS:
        raise row.problem(f"{column} is {gpus:,}, but can be at most {MAX_GPUS:,}.")
    if not gpus:
        history.skip(NO_GPU, row.line)
    return gpus
