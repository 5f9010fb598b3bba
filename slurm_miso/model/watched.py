"""What a node has measured of a job that has one GPU or one slice. `slurm_miso.node.watch` makes these records."""

import re
from enum import StrEnum

from msgspec import Struct

from slurm_miso.model.job_kind import JobKind
from slurm_miso.model.script_verdict import ScriptVerdict

SILENT_S = 180  # three of a watcher's heartbeats
_AGREEMENT, _LEAST_AGREEMENT_MIB = 0.1, 256


class RunEnd(StrEnum):
    RUNNING = "running"
    UNKNOWN = "unknown"  # the watcher stopped first, Slurm did not say, or an `salloc` is between its steps
    COMPLETED = "completed"
    FAILED = "failed"
    OUT_OF_MEMORY = "out of memory"  # on the GPU; only a routed job's node looks for that
    STOPPED = "stopped"  # by Slurm or by a signal: cancelled, preempted, requeued or out of time


class WatchedRun(Struct, frozen=True, omit_defaults=True):
    """One start of a job. A restart of the watcher, or a gap between the steps of an `salloc`, splits it in two.

    None means that the fact was not measured, as in a record of an earlier release.
    """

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
    is_partial: bool = False  # the watcher started after the job, or stopped before it
    end: RunEnd = RunEnd.UNKNOWN
    routed_kind: str = ""  # the `Ticket.similar_digest` of a job whose `gpu:1` was routed
    sm_share: float = 1.0  # its part of the card's multiprocessors
    job_kind: JobKind = JobKind()
    limit_s: float | None = None  # the time limit that the job asked for, not one that we raised; None if it has none
    is_batch: bool | None = None  # False for `srun` and `salloc`
    is_notebook: bool | None = None  # it serves Jupyter, RStudio, a desktop or the like
    may_requeue: bool | None = None
    script: ScriptVerdict | None = None
    whole_gpu_options: tuple[str, ...] = ()  # those that would not keep their meaning on a slice
    submitted_s: float | None = None  # when it became eligible to start
    max_time_s: float | None = None  # its partition's MaxTime; None also if that is unlimited
    cpus: int | None = None
    ram_mib: int | None = None
    node_cpus: int | None = None
    node_ram_mib: int | None = None
    node_gpus: int | None = None
    # What it used that a slice may lack, such as "graphics" or "a step that names a GPU". Empty if it is known to
    # have used nothing of the sort. None on a slice, or if a step or an engine could not be read.
    needs_whole_gpu: str | None = None
    idle_s: float | None = None  # the time in which it held the device and computed nothing, for 10 minutes or more
    # The last two need GPM, and so a Hopper card or a later one. They are means over the samples in which it worked.
    sm_activity: float | None = None  # the fraction of its own multiprocessors that were active
    # The activity of its busiest arithmetic pipe, times `sm_share`. For runs of one kind on one model of card, the
    # ratio of two rates is the ratio of their speeds.
    work_rate: float | None = None

    @property
    def key(self) -> tuple[str, str, int, float]:
        return self.node, self.raw_id, self.run, self.began_s

    @property
    def elapsed_s(self) -> float:
        return max(0.0, self.ended_s - self.began_s)

    @property
    def is_interactive(self) -> bool:
        """Somebody is, or may be, at its keyboard."""
        return self.is_batch is False or bool(self.is_notebook)

    @property
    def kind(self) -> str:
        return kind_of(self.name)


class NodeWatch(Struct, frozen=True):
    """What a node's watcher has seen lately."""

    written_s: float
    running: tuple[WatchedRun, ...] = ()
    ended: tuple[WatchedRun, ...] = ()  # the latest runs that have a kind, for the daemon


def kind_of(name: str) -> str:
    """A user's jobs are of one kind if their names differ only in their numbers."""
    return re.sub(r"\d+(?:\.\d+)?", "#", name)


def peak_tolerance_mib(peak_mib: int) -> float:
    """Peaks that are no further apart than this agree."""
    return max(peak_mib * _AGREEMENT, _LEAST_AGREEMENT_MIB)
