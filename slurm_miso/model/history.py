"""What a user's earlier jobs have shown. Like jobs share speed; only the very same job shares its memory."""

from collections.abc import Mapping

from msgspec import Struct, field

from slurm_miso.model.snapshot import Rate


class MemoryUse(Struct, frozen=True):
    needs_mib: int | None = None
    failed_mib: int = 0


class HistoryEntry(Struct, frozen=True):
    """One kind of job of one user."""

    uid: int
    id: str
    name: str
    born_s: float  # tells it from one that was forgotten
    used_s: float
    rates: tuple[Rate, ...] = ()
    predicted: tuple[float, ...] = ()
    totals: tuple[int, ...] = ()  # the batches of the latest few
    restart_s: float | None = None
    footprints: Mapping[str, MemoryUse] = field(default_factory=dict)  # the latest last


History = Mapping[str, HistoryEntry]
Forgotten = frozenset[tuple[str, float]]  # the id and birth of each entry that its user wants gone
