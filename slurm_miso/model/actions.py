"""What the daemon can do. Each action is safe to repeat, and carries its reason in words."""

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
    limit_s: int | None = None
    nice: int | None = None
    start_now: bool = False
    rebill_on: str | None = None  # the node that it runs on, named again so that Slurm bills its present size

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

    def __str__(self) -> str:
        return f"job {self.job.id}: {self.order.verb}: {self.order.reason}"


Action = ShutGate | Update | Requeue | SendOrder
