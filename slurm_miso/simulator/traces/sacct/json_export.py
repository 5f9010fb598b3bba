"""`sacct --json`, from Slurm 21.08 on. Only the fields that a replay needs are decoded."""

from pathlib import Path

import msgspec
from msgspec import Struct

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import History
from slurm_miso.simulator.traces.sacct.runs import RunMerger, SacctRun
from slurm_miso.simulator.traces.sacct.tres import allocation_in

_UNSET = 0xFFFFFFFE  # Slurm's NO_VAL


class _Flagged(Struct, frozen=True):
    """How versions from 23.02 write some numbers."""

    set: bool = True
    number: float = 0


_Number = float | _Flagged | None


class _Time(Struct):
    submission: _Number
    start: _Number = None
    end: _Number = None
    elapsed: _Number = None
    limit: _Number = None  # minutes


class _Tres(Struct):
    type: str
    name: str | None = None
    count: int | None = None

    def __str__(self) -> str:
        return f"{self.type}/{self.name}={self.count}" if self.name else f"{self.type}={self.count}"


class _Usage(Struct, frozen=True):
    max: tuple[_Tres, ...] = ()
    average: tuple[_Tres, ...] = ()


class _StepTres(Struct, frozen=True):
    requested: _Usage = _Usage()  # despite its name, this is TRESUsageIn


class _StepName(Struct, frozen=True):
    name: str | None = None


class _Step(Struct):
    step: _StepName = _StepName()
    tres: _StepTres = _StepTres()


class _JobTres(Struct):
    allocated: list[_Tres] | None = None


class _State(Struct):
    current: str | list[str]


class _Comments(Struct):
    administrator: str | None = None


class _Job(Struct):
    job_id: int
    time: _Time
    state: _State
    tres: _JobTres
    name: str | None = None
    user: str | None = None
    nodes: str | None = None
    cluster: str | None = None
    partition: str | None = None
    steps: list[_Step] | None = None
    comment: _Comments | None = None


class _Export(Struct):
    jobs: list[_Job]


def read_json(path: Path, text: str) -> History:
    try:
        jobs = msgspec.json.decode(text, type=_Export, strict=False).jobs
    except (msgspec.DecodeError, RecursionError) as error:
        raise MisoError(f"{path} is not what sacct --json writes: {error}.") from error
    merger = RunMerger(History(path, "sacct-json", is_dated=True))
    has_clusters = len({job.cluster for job in jobs}) > 1
    for job in jobs:
        job_id = f"{job.cluster}:{job.job_id}" if has_clusters else str(job.job_id)
        merger.add(_run(job_id, job))
        for step in job.steps or ():
            used = (*step.tres.requested.max, *step.tres.requested.average)
            memory_mib, utilisation = _most(used, "gpumem") / 2**20, _most(used, "gpuutil") / 100
            merger.add_step(job_id, memory_mib, utilisation, step.step.name == "batch")
    return merger.finish()


def _run(job_id: str, job: _Job) -> SacctRun:
    start_s, end_s, elapsed_s = _value(job.time.start), _value(job.time.end), _value(job.time.elapsed)
    state = job.state.current if isinstance(job.state.current, str) else next(iter(job.state.current), "")
    return SacctRun(
        job_id,
        _value(job.time.submission) or start_s,
        start_s or None,
        (elapsed_s or max(0.0, end_s - start_s)) if end_s else None,
        state.upper(),
        allocation_in(",".join(map(str, job.tres.allocated or ()))),
        job.name or "",
        job.partition or "",
        60 * _value(job.time.limit) or None,
        (job.comment and job.comment.administrator) or "",
        job.user or "",
        job.nodes or "",
    )


def _value(number: _Number) -> float:
    value = (number.number if number.set else 0.0) if isinstance(number, _Flagged) else number or 0.0
    return value if 0 < value < _UNSET else 0.0


def _most(used: tuple[_Tres, ...], name: str) -> int:
    return max((it.count or 0 for it in used if it.name == name), default=0)
