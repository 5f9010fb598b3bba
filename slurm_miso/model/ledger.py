"""The daemon's stored state. Safety depends only on Slurm and the spool, so losing the ledger loses no job's work."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec import field as struct_field

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.history import Command, History
from slurm_miso.model.messages import Instruction, SliceFailure, Verb
from slurm_miso.model.plan import Memory
from slurm_miso.model.snapshot import Rate


class MpsSample(Struct, frozen=True):
    """A job's batch rate at one MPS cap."""

    run: int
    cap: int
    mix: tuple[str, ...]  # the jobs that shared the slice
    batches_per_s: float


class Knowledge(Struct, frozen=True):
    """The measurements of one stage of a job. A stage is one program run under `slurm-miso run`."""

    stage: str = ""
    batches: int = 0
    total: int | None = None
    rates: tuple[Rate, ...] = ()
    needs_mib: int | None = None  # peak GPU memory, with a margin
    failed_mib: int = 0  # the largest slice on which the job ran out of memory
    save_s: float | None = None
    startup_s: float | None = None
    follows: bool = False  # whether an earlier stage of the job came before this one
    samples: tuple[MpsSample, ...] = ()
    predicted: tuple[float, ...] = ()
    profiled: bool = False
    largest_mib: int = 0  # the memory of the largest slice that the job has run on
    fallback_mib: int = 0  # the job's minimum, after it ran out of memory on a slice that we had shrunk it to
    sees_failed_allocations: bool = False  # as the program last reported while it could save


class JobRecord(Struct, frozen=True):
    since: int  # the job's `Ticket.since`, which distinguishes it from an older job with the same id
    knowledge: Knowledge = Knowledge()
    could_save: bool = False
    run: int | None = None  # the latest run that was seen running
    elapsed_s: int = 0  # the length of that run, up to when the job was asked to save
    earlier_s: int = 0  # the total length of the earlier runs
    why: str = ""  # why the job has its size
    instruction: Instruction | None = struct_field(default=None, name="order")  # the latest for the job's wrapper
    admitted_s: float | None = None  # when the job was admitted; None once it has started
    # The nodes on which Slurm failed to start the job, and until when each is avoided.
    avoided_nodes: Mapping[str, float] = struct_field(default_factory=dict, name="avoid")
    limited_by: str = ""  # the limit that Slurm last named; any update of the job briefly clears Slurm's reason
    failed_saves: int = struct_field(default=0, name="refusals")
    # After a failed save, the job is not asked to save again before this time.
    backoff_until_s: float = struct_field(default=0.0, name="rest_until_s")
    interrupted_run: int | None = None  # the latest run that was ended by a signal that we did not send
    failed_run: int | None = None  # the latest run whose slice could not be made
    served_s: float = 0.0
    failed_under_mps: bool = struct_field(default=False, name="died_sharing")
    # The key of the history entry that this job has contributed to.
    history_key: str = struct_field(default="", name="likeness")
    # This field and the next two are reset at each run.
    saves_asked_for: int = struct_field(default=0, name="saves_ordered")
    refunded_s: float = 0.0  # time added to the job's limit, for saves and for restarts on the same slice
    # How many of the wrapper's notices have been copied to the job's event log.
    notices_logged: int = struct_field(default=0, name="notices_told")
    failed_starts: int = 0  # runs that ended for want of a slice, which do not count as restarts
    edit_refusal: str = ""  # Slurm's message, if it refused the last edit of the job
    refused_edits: int = 0
    edit_retry_s: float = 0.0  # after a refusal, the job is not admitted before this time
    instruction_sent_s: float = struct_field(default=0.0, name="order_sent_s")
    explained_run: int | None = None  # the latest run whose end is in the job's event log, or needs no entry there
    held_s: float = 0.0  # for how long a hold, a dependency or a limit has kept it pending, before `held_since_s`
    held_since_s: float | None = None
    preempted_s: float | None = None  # when the daemon began this run's grace time
    died_run: int | None = None  # the latest run whose program died for lack of GPU memory, or under MPS
    command: Command | None = None  # set if a successful end would prove how much memory the command needs
    pinned_because: str = ""  # the reason that the job's wrapper has given last
    has_refused_restarts: bool = False  # its wrapper has ruled out a restart, even after running out of memory

    def was_told_to_go(self, run: int) -> bool:
        return self.instruction is not None and (self.instruction.run, self.instruction.verb) == (run, Verb.GO)

    def was_requeued_by_us(self, run: int) -> bool:
        return self.was_told_to_go(run) or self.failed_run == run


class GpuFailures(Struct, frozen=True):
    latest: SliceFailure
    count: int  # it returns to 0 when the GPU has long been in service without a failure
    rested_until_s: float


class LeaseEntry(Struct, frozen=True):
    reason: str = ""  # why it was asked for, or is being given back
    job_id: str = ""  # the MIG job in whose place it waited
    priority: int = 0  # this field and the next two are what was last asked of Slurm while the lease waited
    minutes: int = 0
    least_minutes: int = 0
    was_used: bool = False
    unreported_s: float | None = None  # since when it has run without its node reporting it
    preempted_s: float | None = None
    returned_s: float | None = None  # when it was last asked to give its GPU back
    renewed_s: float = 0.0  # when it was last told that its empty GPU is still wanted


class Setback(Struct, frozen=True):
    """A failure to borrow, after which the same is not tried for a while."""

    text: str
    fix: str
    count: int
    until_s: float
    lease_id: str = ""
    free_gpus: int = 0  # for a node: how many GPUs Slurm had to choose from


@dataclass(frozen=True, slots=True)
class Leg:
    """One job's part in a move. A source or target of None is the queue."""

    job_id: str
    run: int
    source: Place | None
    target: Place | None
    reason: str


def gpus_of(legs: Iterable[Leg]) -> set[GpuId]:
    return {place.gpu_id for leg in legs for place in (leg.source, leg.target) if place}


@dataclass(frozen=True, slots=True)
class Move:
    """Changes of place that are all carried out, or none. No other plan touches their GPUs until the move ends."""

    id: int
    began_s: float
    legs: tuple[Leg, ...]
    going_s: float | None = None  # when every job had saved and was told to go


@dataclass(frozen=True, slots=True)
class Ledger:
    jobs: Mapping[str, JobRecord] = field(default_factory=dict)
    moves: tuple[Move, ...] = ()
    last_move: int = 0
    # GPUs that failed to create a slice, by `gpu_key`, and until when each is left unused.
    resting: Mapping[str, float] = field(default_factory=dict)
    memory: Memory = field(default_factory=dict)
    history: History = field(default_factory=dict)
    lengths_s: tuple[float, ...] = ()  # see `Snapshot.lengths_s`
    policy: str = ""  # the policy that wrote `memory`
    gpu_failures: Mapping[str, GpuFailures] = field(default_factory=dict)  # by `gpu_key`
    leases: Mapping[str, LeaseEntry] = field(default_factory=dict)
    lease_setbacks: Mapping[str, Setback] = field(default_factory=dict)
    # The nodes on which the leases that were last wanted may start, by the digest of their scope.
    lease_scopes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    last_end_s: float = 0.0  # when a MIG job was last seen to end
