"""What a node has measured of a job that has one GPU or one slice. `slurm_miso.node.watch` makes these records."""

import re
from enum import StrEnum

from msgspec import Struct

from slurm_miso.model.job_kind import JobKind


class RunEnd(StrEnum):
    """Only a routed job's node learns how its script ended."""

    RUNNING = "running"
    UNKNOWN = "unknown"
    COMPLETED = "completed"
    FAILED = "failed"
    OUT_OF_MEMORY = "out of memory"
    STOPPED = "stopped"  # by Slurm or by a signal: cancelled, preempted, requeued or out of time


class WatchedRun(Struct, frozen=True, omit_defaults=True):
    """One start of a job. A restart of the watcher, or a gap between the steps of an `salloc`, splits it in two."""

    job_id: str  # as sacct's JobID: "12", or "12_3" for an array task
    raw_id: str  # as sacct's JobIDRaw
    run: int  # Slurm's restart count
    uid: int
    name: str  # the owner's own text
    node: str
    began_s: float  # by the node's clock
    ended_s: float
    gpu: str  # the driver's name for the card; empty if the run has no sample
    memory_mib: int  # of the GPU or the slice that the job had
    peak_mib: int  # the most that was in use at any sample, including the CUDA context
    use: float | None  # the mean fraction of the time in which a kernel ran; None on a slice, where NVML does not say
    samples: int
    profile: str = ""  # empty for a whole GPU that is not in MIG mode
    supports_mig: bool = True
    is_partial: bool = False  # the job was already running when the watcher started
    end: RunEnd = RunEnd.UNKNOWN
    routed_kind: str = ""  # the `Ticket.similar_digest` of a job whose `gpu:1` was routed
    sm_share: float = 1.0
    job_kind: JobKind = JobKind()
    limit_s: float | None = None  # the time limit that the job asked for, not one that we raised; None if it has none
    work_rate: float | None = None  # the mean number of multiprocessors at work, where the card has GPM
    needs_whole_gpu: str = ""  # what it used that a slice lacks, such as "graphics"

    @property
    def key(self) -> tuple[str, str, int, float]:
        return self.node, self.raw_id, self.run, self.began_s

    @property
    def elapsed_s(self) -> float:
        return max(0.0, self.ended_s - self.began_s)

    @property
    def kind(self) -> str:
        return kind_of(self.name)


class NodeWatch(Struct, frozen=True):
    """What a node's watcher has seen lately."""

    written_s: float
    running: tuple[WatchedRun, ...] = ()
    ended: tuple[WatchedRun, ...] = ()  # the latest routed runs, for the daemon


def kind_of(name: str) -> str:
    """A user's jobs are of one kind if their names differ only in their numbers."""
    return re.sub(r"\d+(?:\.\d+)?", "#", name)
