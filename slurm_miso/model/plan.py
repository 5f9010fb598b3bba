"""A policy's input settings and its output, the plan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from msgspec import Struct, field

from slurm_miso.model.geometry import Place
from slurm_miso.model.pool import LeaseChange, LeaseRequest
from slurm_miso.model.snapshot import Snapshot

Memory = Mapping[str, Any]  # what a policy carries from one plan to the next; plain JSON, and safe to lose
QueueOrder = Literal["worth", "fifo", "shortest", "las", "gittins", "slurm"]


@dataclass(frozen=True, slots=True)
class Rules:
    max_wait_s: float = 4 * 3600.0  # a job that has waited this long is overdue, and slots are reserved for it
    max_restarts: int = 20  # a job that has been restarted this often is not moved again
    pinned_may_grow: bool = True  # whether a pinned job may start on more than its floor, when there is room to spare
    horizon_s: float = 300.0  # how long a layout is expected to last; a move must repay its restart within this time
    static_layout: tuple[int, ...] = ()  # compute sizes, for the static policies; empty means 3,2,2 or 2,1,1
    order: QueueOrder = "worth"  # how `adaptive` weights jobs; "slurm" makes every policy keep Slurm's order
    las_limits_s: tuple[float, ...] = (3250.0, 7200.0)  # GPU-seconds at which a job drops a queue, as in Tiresias
    max_load: float = 0.0  # new jobs are held while started jobs' floors exceed this multiple of the GPUs; 0 is off
    kept_sizes: tuple[int, ...] = ()  # slices that are kept for urgent jobs, and used by other jobs until needed
    lease_s: float = 3600.0  # how far ahead a lease is taken or extended, unless a pinned job on it needs longer
    priority_margin: float = 0.2  # a job may go before one of its tier if its priority is at most this share lower


class Change(Struct, frozen=True):
    job_id: str
    place: Place | None  # None sends a running job back to wait
    reason: str  # for the job's owner to read


class Plan(Struct, frozen=True):
    changes: tuple[Change, ...] = ()  # at most one for a job; all other jobs stay as they are
    waiting: Mapping[str, str] = field(default_factory=dict)  # why a job is left without a place, where it is known
    wake_at_s: float | None = None  # when to plan again even if nothing has happened
    memory: Memory = field(default_factory=dict)
    lease_requests: tuple[LeaseRequest, ...] = ()  # all the leases that should be waiting; any other is withdrawn
    lease_changes: tuple[LeaseChange, ...] = ()  # at most one for a borrowed GPU; other leases stay as they are


class Policy(Protocol):
    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        """Pure: the same snapshot and memory always give the same plan."""
