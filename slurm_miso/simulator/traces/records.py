"""The job record that every trace reader produces and every replay consumes."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from slurm_miso.errors import MisoError
from slurm_miso.model.job_kind import Number

NO_GPU, NEVER_RAN, NOT_ENDED, UNREADABLE = "used no GPU", "never ran", "not ended", "unreadable row"
LEASE = "slurm-miso's lease"
MAX_GPUS = 1_000_000  # of one job
_LINES_KEPT = 20


class Slice(NamedTuple):
    """The MIG slice that a job was given."""

    share: float  # of its GPU's compute
    memory_gb: int = 0  # 0 where the record does not say


class TraceRecord(Struct, gc=False):
    """A job that ran on GPUs and ended. It is a msgspec Struct to save memory, as a history may hold millions."""

    id: str
    submit_s: float
    duration_s: float  # on the GPUs or slice that it had, summed over its runs
    gpus: int = 1
    gpu_seconds: float = 0.0  # as recorded, with a slice counted as its share of a GPU
    workload: str = ""  # the model or application, where the trace names one
    name: str = ""
    wait_s: float | None = None
    slice: Slice | None = None
    gpu_type: str = ""
    partition: str = ""
    memory_mib: float | None = None  # the peak of GPU memory
    utilisation: float | None = None  # the peak, from 0 to 1, which is what Slurm's `gpuutil` records
    model_scale: int = 1
    line: int = 0
    limit_s: float | None = None  # its --time, where the trace has it
    mean_use: float | None = None  # the average utilisation, from jobstats or `slurm-miso watch`
    nodes: int = 0  # 0 where the trace does not say
    kind: str = ""  # jobs of one kind differ only in numbers
    numbers: tuple[Number, ...] = ()
    may_route: bool = True  # false if routing is known to leave it alone, as it does a job that is not a batch job
    has_failed: bool = False
    user: str = ""
    node: str = ""  # if it ran once, on one node
    cpus: int = 0  # on all of its nodes together, as is the next
    ram_mib: int = 0

    @property
    def start_s(self) -> float:
        return self.submit_s + (self.wait_s or 0)

    @property
    def is_inference(self) -> bool:
        """DeepBoot's traces name a service as `infer-MODEL-N`."""
        return self.workload.startswith("infer-")


@dataclass
class History:
    path: Path
    format: str
    is_dated: bool = False  # whether its times are calendar times, and not seconds from its start
    records: list[TraceRecord] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    skipped_lines: defaultdict[str, list[int]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    @property
    def jobs(self) -> int:
        return len(self.records) + self.skipped.total() - self.skipped[UNREADABLE]

    def skip(self, reason: str, line: int = 0) -> None:
        self.skipped[reason] += 1
        if line and len(self.skipped_lines[reason]) < _LINES_KEPT:
            self.skipped_lines[reason].append(line)

    def describe_skips(self) -> list[str]:
        def where(reason: str) -> str:
            lines = self.skipped_lines.get(reason, [])
            more = " ..." if len(lines) < self.skipped[reason] else ""
            return f" (line {', '.join(map(str, lines))}{more})" if lines else ""

        return [f"{count:,} {reason}{where(reason)}" for reason, count in self.skipped.most_common()]

    def remarks(self) -> list[str]:
        """The notes and skipped jobs that a replay reports to the user."""
        return [*self.notes, *([f"Skipped: {'; '.join(self.describe_skips())}."] if self.skipped else [])]

    def replayable(self) -> list[TraceRecord]:
        if not self.records:
            which = " that ran on GPUs and ended" if self.skipped else ""
            raise MisoError(" ".join([f"{self.path} has no jobs{which}.", *self.remarks()]))
        return self.records
