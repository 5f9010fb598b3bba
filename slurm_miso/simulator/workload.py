"""The jobs of a replay, from a trace file or a generator."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from msgspec import structs

from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.simulator.assumptions import Assumptions, assume, whole_gpu_reason
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.blox_stream import Stream
from slurm_miso.simulator.traces.formats import OWN, SITE, read_history
from slurm_miso.simulator.traces.generator import generate
from slurm_miso.simulator.traces.jobs import TraceJob, with_named_workloads
from slurm_miso.simulator.traces.records import History, TraceRecord

ASSUMED_CURVES = (
    "The trace has no speeds on slices, so each job is assigned a random curve from the profiles. "
    "A job with no recorded memory is assumed to need as much as that curve's workload."
)
_MIN_DURATION_S = 0.001  # a shorter job can vanish in rounding when it is added to a late submission time
_STREAM_OVERRUN = 1.25
OTHER_LOADS = (0.5, 1.5)  # multiples of the arrival rate that a report also replays


@dataclass(frozen=True)
class Workload:
    path: Path
    records: Sequence[TraceRecord] | Stream  # in order of submission
    names_curves: bool = False  # whether each job's workload is one of the profiles
    notes: tuple[str, ...] = ()

    def for_slices(self, model: GpuModel, tracked: range | None = None) -> "Workload":
        """Keeps the jobs that a MIG policy can run. An endless stream is cut off some way past the tracked jobs."""
        if self.names_curves:
            return self._with_curves_only()
        if isinstance(self.records, Stream):
            singles: Iterable[TraceRecord] = (job for job in self.records if job.gpus == 1)
            count = round((tracked or range(1)).stop * _STREAM_OVERRUN)
            return replace(self, records=list(islice(singles, count)), notes=(ASSUMED_CURVES,))
        reasons = Counter(whole_gpu_reason(job, model) for job in self.records)
        left_out = ", ".join(f"{count:,} that {reason}" for reason, count in reasons.items() if reason)
        if not reasons[""]:
            raise MisoError(f"{self.path} has no job that could use a slice: {left_out}. Try --policy tiresias:fjf.")
        notes = *self.notes, ASSUMED_CURVES, *([f"Jobs left out: {left_out}."] if left_out else [])
        return replace(self, records=[job for job in self.records if not whole_gpu_reason(job, model)], notes=notes)

    def _with_curves_only(self) -> "Workload":
        records = list(self.records)
        kept = [job for job in records if job.gpus == 1 and job.workload]
        if not kept:
            raise MisoError(f"{self.path} has no job that could use a slice. Try --policy backfill.")
        if len(kept) == len(records):
            return self
        note = f"Jobs left out: {len(records) - len(kept):,} that take whole GPUs. `simulate --pool` replays them too."
        return replace(self, records=kept, notes=(*self.notes, note))

    def with_curves(self, setup: Setup) -> tuple[Setup, list[TraceJob]]:
        if self.names_curves:
            return setup, with_named_workloads(self.path, self.records, setup.curves, setup.model)
        jobs, curves = assume(list(self.records), setup.curves, setup.model, Assumptions(), setup.seed)
        return replace(setup, curves=curves), jobs

    def faster(self, factor: float) -> "Workload":
        return replace(self, records=faster(list(self.records), factor))

    def at_rate(self, jobs_per_hour: float) -> "Workload":
        jobs = list(self.records)
        if jobs[-1].submit_s == jobs[0].submit_s:
            raise MisoError(f"the jobs of {self.path} are all submitted at once, so its load cannot be changed.")
        return self.faster(jobs_per_hour * (jobs[-1].submit_s - jobs[0].submit_s) / (len(jobs) - 1) / 3600)


def faster(jobs: Sequence[TraceRecord], factor: float) -> list[TraceRecord]:
    return [structs.replace(job, submit_s=job.submit_s / factor) for job in jobs]


def in_order(history: History) -> list[TraceRecord]:
    """Sorts the jobs by submission, starting at time 0 if the history has dates.

    Duplicate ids get a suffix, and a job of length 0 gets one second.
    """
    jobs = sorted(history.replayable(), key=lambda job: job.submit_s)
    origin_s, seen = jobs[0].submit_s if history.is_dated else 0.0, Counter[str]()
    ordered = []
    for job in jobs:
        seen[job.id] += 1
        own = structs.replace(job, submit_s=job.submit_s - origin_s)
        own.id += f"~{seen[job.id]}" if seen[job.id] > 1 else ""
        if not own.duration_s:
            own.duration_s, own.gpu_seconds = 1.0, own.gpus
        own.duration_s = max(own.duration_s, _MIN_DURATION_S)
        ordered.append(own)
    return ordered


def read_workload(path: Path) -> Workload:
    history = read_history(path)
    return Workload(path, in_order(history), history.format in (OWN, SITE), tuple(history.remarks()))


def miso_workload(count: int, jobs_per_hour: float, seed: int) -> Workload:
    jobs = generate(count, 3600 / jobs_per_hour, seed, flat=True)
    records = [TraceRecord(it.id, it.submit_s, it.duration_s, 1, it.duration_s, it.workload) for it in jobs]
    return Workload(Path("MISO's jobs"), records, names_curves=True)
