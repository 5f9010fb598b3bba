"""What the wrapper, the daemon and the nodes tell each other through the spool. No message holds a clock time."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from slurm_miso.model.geometry import GpuModel, slot_mask
from slurm_miso.model.lease import LeaseReport

# Reports are untrusted, so every number in one has bounds.
Count = Annotated[int, Meta(ge=0, le=10**15)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]

_MEMORY_MARGIN = 1.15
_CONTEXT_MIB = 600
MAX_NOTICES, MAX_NOTICE_LENGTH = 6, 300
Notice = Annotated[str, Meta(max_length=MAX_NOTICE_LENGTH)]


class Phase(StrEnum):
    RUNNING = "running"
    SAVING = "saving"  # the program has been asked to save
    SAVED = "saved"  # the program confirmed its checkpoint and exited; the wrapper waits for an instruction
    OUT_OF_MEMORY = "out_of_memory"  # also used for a GPU fault under MPS; the wrapper waits for an instruction
    PARKED = "parked"  # the wrapper has seen "go" and will never start the program again in this run
    PREEMPTED = "preempted"  # the program has stopped in Slurm's grace time, and Slurm will requeue or cancel the job
    OUT_OF_TIME = "out_of_time"  # the program has stopped for the time limit; the wrapper may requeue the job itself
    ENDED = "ended"  # this `slurm-miso run` is over; the script may have more to do


WAITING = (Phase.SAVED, Phase.OUT_OF_MEMORY)  # the program has stopped, and its wrapper awaits an instruction


@dataclass(frozen=True, slots=True)
class Report:
    """From a job's wrapper to the daemon."""

    run: Count
    sequence: Count
    phase: Phase = Phase.RUNNING
    # The last move that the wrapper acted on, or 0. With the phase RUNNING, the wrapper has abandoned that move.
    # It is 0 if the phase is SAVED or OUT_OF_MEMORY and no instruction caused that.
    move: Count = 0
    answered: Count = 0  # the number of the last "go", "stay" or "stop" that the wrapper has read
    can_save: bool = False
    pinned_because: Annotated[str, Meta(max_length=200)] = ""  # why the job must not be resized
    # Identifies the program; each stage has its own speed and memory use.
    stage: Annotated[str, Meta(max_length=200)] = ""
    batches: Count = 0  # over all runs of the stage
    total: Count | None = None
    rate: Annotated[float, Meta(ge=1e-9, le=1e9)] | None = None  # batches per second in this run, excluding pauses
    rate_s: Seconds = 0.0  # the seconds of steady work over which `rate` was measured
    startup_s: Seconds | None = None  # from starting the program to its first batch
    save_s: Seconds | None = None  # from the signal to the program's exit
    peak_mib: Count | None = None
    peak_is_exact: bool = False  # from the framework's allocator; the driver's figure overstates the need
    under_mps: bool = False  # the MPS server lists the program; CUDA silently runs without MPS if it cannot connect
    since: Count = 0  # `Ticket.since`, which distinguishes jobs with the same id; 0 if unknown
    may_restart: bool = False  # whether the job, though pinned, should be restarted if it runs out of GPU memory
    # The time in this run that saves and restarts in place have taken from training.
    stalled_s: Seconds | None = None
    notices: Annotated[tuple[Notice, ...], Meta(max_length=MAX_NOTICES)] = ()  # for `explain`; a run only adds to them
    # Whether the program ends as OUT_OF_MEMORY on any failed allocation, even one that its own code would catch.
    sees_failed_allocations: bool = False
    reads_own_directory: bool = False  # for its instructions; a wrapper of an earlier release reads orders/


class Verb(StrEnum):
    SAVE = "save"
    GO = "go"  # park: the job is about to be requeued
    STAY = "stay"  # the move is cancelled: continue on the same slice
    STOP = "stop"  # a restart would not help: exit with a non-zero status


@dataclass(frozen=True, slots=True)
class Instruction:
    """From the daemon to a job's wrapper. A later move has a larger number."""

    run: int
    move: int
    verb: Verb
    reason: str  # for the job's log
    wait_s: float = 0.0  # with SAVE: how long from now the wrapper waits for "go"
    since: int = 0  # as in a report


class SliceState(StrEnum):
    READY = "ready"
    STUCK = "stuck"  # the job has ended, but the driver refuses to destroy the slice
    FOREIGN = "foreign"  # not created by slurm-miso


class SliceReport(Struct, frozen=True):
    profile: str
    start: int
    slots: int
    state: SliceState
    job_id: str | None = None
    run: int | None = None
    note: str = ""
    sharers: tuple[str, ...] = ()  # the other jobs that share the slice under MPS

    @property
    def mask(self) -> int:
        return slot_mask(self.start, self.slots)


class GpuReport(Struct, frozen=True):
    index: int
    model: GpuModel | None  # None if the GPU cannot be used, and `problem` says why
    slices: tuple[SliceReport, ...] = ()
    problem: str = ""
    fault: str = ""  # why the GPU failed to make a slice, until a trial slice has succeeded
    lease: LeaseReport | None = None  # from the prolog of a lease until the GPU is Slurm's again
    is_refused: bool = False  # it takes no new job or lease, because of the unsafe setting that `problem` names


class SliceFailure(Struct, frozen=True):
    job_id: str
    run: int
    gpu: int | None
    reason: str


class HookState(StrEnum):
    """Whether slurmd runs our hooks on a node."""

    PLUGIN = "plugin"
    MISSING = "missing"  # no job is admitted to the node

    @classmethod
    def _missing_(cls, value: object) -> "HookState":
        """Stored records may name a way of running the hooks that no longer exists."""
        return cls.MISSING


MISSING_HOOKS = "slurmd has not loaded slurm-miso's SPANK plugin, so no MIG job is started there"


class NodeReport(Struct, frozen=True):
    """From a node's hooks, and from `node sync`, to the daemon."""

    node: str
    sequence: int
    gpus: tuple[GpuReport, ...]
    failures: tuple[SliceFailure, ...] = ()  # only the most recent ones
    hooks: HookState = HookState.MISSING
    lost: tuple[tuple[str, int], ...] = ()  # the jobs and runs that are running in Slurm, and have no script here


def memory_needed_mib(peak_mib: int, is_exact: bool) -> int:
    """The slice memory needed for a reported peak. An allocator's figure leaves out the CUDA context."""
    with_margin_mib = round(peak_mib * _MEMORY_MARGIN)
    return with_margin_mib + _CONTEXT_MIB if is_exact else with_margin_mib
