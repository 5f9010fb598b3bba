"""What a policy answers, and the site's settings that it obeys."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import Struct, field

from slurm_miso.model.geometry import Place
from slurm_miso.model.snapshot import Snapshot

Memory = Mapping[str, Any]  # what a policy carries from one plan to the next; plain JSON, and safe to lose


@dataclass(frozen=True, slots=True)
class Rules:
    max_wait_s: float = 4 * 3600.0  # after this long, room is reserved for a waiting job
    max_restarts: int = 20  # a job that has had this many is pinned
    pinned_may_grow: bool = False  # whether a pinned job may start on more than its floor
    horizon_s: float = 300.0  # how long a layout is expected to last, and so the time in which a restart must pay
    static_layout: tuple[int, ...] = ()  # compute sizes, for the static policies; empty is 3,2,2 or 2,1,1


class Change(Struct, frozen=True):
    job_id: str
    place: Place | None  # None sends a running job back to wait
    reason: str  # for the job's owner to read


class Plan(Struct, frozen=True):
    changes: tuple[Change, ...] = ()  # at most one for a job; all other jobs stay as they are
    waiting: Mapping[str, str] = field(default_factory=dict)  # why a job is left without a place, where it is known
    wake_at_s: float | None = None  # when to plan again even if nothing has happened
    memory: Memory = field(default_factory=dict)


class Policy(Protocol):
    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        """Pure: the same snapshot and memory always give the same plan."""
