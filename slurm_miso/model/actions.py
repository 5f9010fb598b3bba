"""The daemon's actions. Each is safe to repeat, and carries a reason for the log."""

from dataclasses import dataclass
from enum import IntEnum, auto

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.messages import Instruction
from slurm_miso.model.pool_listing import LeaseScope
from slurm_miso.model.ticket import Ticket


class ActionPhase(IntEnum):
    """The order in which a tick's actions are taken. Those of one phase stay in the order that they were decided in."""

    GATE = auto()
    LEASE_ENDS = auto()  # so that no job is admitted to a lease that is too short for it
    CLAIMS = auto()  # so that Slurm sees the better jobs before those that are admitted outright
    JOBS = auto()
    PREEMPTIONS = auto()  # after the victims have been gated again
    LEASES = auto()
    INSTRUCTIONS = auto()
    COMMENTS = auto()


@dataclass(frozen=True, slots=True)
class ShutGate:
    reason: str
    phase: ActionPhase = ActionPhase.GATE

    def __str__(self) -> str:
        return f"shut the gate: {self.reason}"


@dataclass(frozen=True, slots=True)
class Update:
    """One atomic edit of a job. A field that is None stays as it is."""

    job: SlurmJob
    verb: str
    reason: str
    ticket: Ticket | None = None
    gated: bool | None = None
    node: str | None = None
    compute: int | None = None
    mig_type: str = ""  # with `compute`: the type of the GRES, which lets the job open its GPU's device file
    limit_s: int | None = None
    nice: int | None = None
    start_now: bool = False
    held: bool | None = None  # with `ticket` alone: places an administrator's hold, or releases it
    rebill_on: str | None = None  # the job's node; setting it again makes Slurm bill the job's current size
    in_comment: bool = True  # if false, `ticket` is kept only in the spool, and our text leaves AdminComment
    phase: ActionPhase = ActionPhase.JOBS

    def __str__(self) -> str:
        return f"job {self.job.id}: {self.verb}: {self.reason}"


@dataclass(frozen=True, slots=True)
class GiveBack:
    """Gives a pending job its own request for `gpu:1` again, in place of a slice."""

    job: SlurmJob
    reason: str
    phase: ActionPhase = ActionPhase.JOBS

    def __str__(self) -> str:
        return f"job {self.job.id}: give its own request back: {self.reason}"


@dataclass(frozen=True, slots=True)
class Requeue:
    job: SlurmJob
    reason: str
    phase: ActionPhase = ActionPhase.JOBS

    def __str__(self) -> str:
        return f"job {self.job.id}: requeue: {self.reason}"


@dataclass(frozen=True, slots=True)
class SendInstruction:
    job: SlurmJob
    instruction: Instruction
    is_repeat: bool = False  # the spool has the instruction, but the wrapper has not read it
    in_public: bool = False  # for a wrapper of an earlier release
    phase: ActionPhase = ActionPhase.INSTRUCTIONS

    def __str__(self) -> str:
        return f"job {self.job.id}: {self.instruction.verb}: {self.instruction.reason}"


@dataclass(frozen=True, slots=True)
class Preempt:
    """Requeues or cancels a running job, as its `preempt_mode` says."""

    job: SlurmJob
    reason: str
    only_warns: bool = False  # begins its grace time, with the signal that Slurm would send
    phase: ActionPhase = ActionPhase.PREEMPTIONS

    def __str__(self) -> str:
        return f"job {self.job.id}: {'warn' if self.only_warns else 'preempt'}: {self.reason}"


@dataclass(frozen=True, slots=True)
class SubmitLease:
    """Repeating it makes a second lease, which the next tick withdraws."""

    scope: LeaseScope
    reason: str
    priority: int
    limit_s: float
    least_s: float  # the shortest limit with which Slurm may start it
    idle_s: float | None = None  # after so long without a slice it ends by itself, if that is before `lease_idle_s`
    phase: ActionPhase = ActionPhase.LEASES

    def __str__(self) -> str:
        return f"submit a lease in {','.join(self.scope.partitions)}: {self.reason}"


@dataclass(frozen=True, slots=True)
class EditLease:
    """A field that is None stays as it is."""

    lease_id: str
    reason: str
    priority: int | None = None
    limit_s: float | None = None
    least_s: float | None = None
    phase: ActionPhase = ActionPhase.LEASES

    def __str__(self) -> str:
        return f"lease {self.lease_id}: set its {'priority' if self.limit_s is None else 'time limit'}: {self.reason}"


@dataclass(frozen=True, slots=True)
class CancelLease:
    lease_id: str
    reason: str
    only_if_waiting: bool = False
    phase: ActionPhase = ActionPhase.LEASES

    def __str__(self) -> str:
        return f"lease {self.lease_id}: cancel: {self.reason}"


@dataclass(frozen=True, slots=True)
class ReturnLease:
    """Asks a running lease to end once its GPU has no slice."""

    lease_id: str
    reason: str
    phase: ActionPhase = ActionPhase.LEASES

    def __str__(self) -> str:
        return f"lease {self.lease_id}: give its GPU back: {self.reason}"


@dataclass(frozen=True, slots=True)
class RenewLease:
    """Keeps a running lease whose GPU has no slice from ending by itself."""

    lease_id: str
    phase: ActionPhase = ActionPhase.LEASE_ENDS

    def __str__(self) -> str:
        return f"lease {self.lease_id}: keep its empty GPU"


LeaseAction = SubmitLease | EditLease | CancelLease | ReturnLease | RenewLease
Action = ShutGate | Update | GiveBack | Requeue | SendInstruction | Preempt | LeaseAction
