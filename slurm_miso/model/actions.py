"""The daemon's actions. Each is safe to repeat, and carries a reason for the log."""

from dataclasses import dataclass

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.messages import Order
from slurm_miso.model.ticket import Ticket


@dataclass(frozen=True, slots=True)
class ShutGate:
    reason: str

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
    rebill_on: str | None = None  # the job's node; setting it again makes Slurm bill the job's current size
    in_comment: bool = True  # if false, `ticket` is kept only in the spool, and our text leaves AdminComment

    def __str__(self) -> str:
        return f"job {self.job.id}: {self.verb}: {self.reason}"


@dataclass(frozen=True, slots=True)
class Requeue:
    job: SlurmJob
    reason: str

    def __str__(self) -> str:
        return f"job {self.job.id}: requeue: {self.reason}"


@dataclass(frozen=True, slots=True)
class SendOrder:
    job: SlurmJob
    order: Order
    is_repeat: bool = False  # the spool has the order, but the wrapper has not read it

    def __str__(self) -> str:
        return f"job {self.job.id}: {self.order.verb}: {self.order.reason}"


Action = ShutGate | Update | Requeue | SendOrder
