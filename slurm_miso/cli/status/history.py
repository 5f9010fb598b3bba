"""Lists and deletes the entries of a user's own history."""

import time
from collections.abc import Sequence
from statistics import median

from rich.table import Table
from rich.text import Text

from slurm_miso.errors import MisoError
from slurm_miso.model.history import HistoryEntry, MemoryUse
from slurm_miso.spool.layout import Spool


def remembered(spool: Spool, uid: int) -> list[HistoryEntry]:
    """The user's entries, most recent first, except those that the daemon has been asked to delete."""
    entries = spool.read_history(uid)
    forgotten = spool.read_forgotten(uid) if entries else frozenset()
    return sorted((it for it in entries if (it.id, it.born_s) not in forgotten), key=lambda it: -it.used_s)


def forget(spool: Spool, uid: int, names: Sequence[str] | None) -> int:
    """Deletes the entries with these ids or job names, or all entries for None. Returns how many were deleted."""
    entries = remembered(spool, uid)
    for name in names or ():
        if not any(name in (it.id, it.name) for it in entries):
            raise MisoError(f"your history has no id or name {name!r}. `slurm-miso history` lists them.")
    kept = [it for it in entries if names is not None and it.id not in names and it.name not in names]
    if len(kept) < len(entries):
        spool.write_forgotten(uid, frozenset((it.id, it.born_s) for it in spool.read_history(uid) if it not in kept))
    return len(entries) - len(kept)


def _memory_mib(use: MemoryUse) -> int:
    return max(use.needs_mib or 0, use.failed_mib, use.proved_mib)


def as_table(entries: Sequence[HistoryEntry]) -> Table:
    titles = "Id", "Name", "Last run", "Batches a second", "Batches", "Restart", "Memory"
    table = Table(*titles, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for it in entries:
        rates = sorted(it.rates, key=lambda rate: (rate.model, rate.sm_share))
        needs_mib = max((_memory_mib(one) for one in it.footprints.values()), default=0)
        needs_mib = max(needs_mib, it.evidence.peak_mib)
        cells = (
            it.id,
            it.name,
            time.strftime("%Y-%m-%d %H:%M", time.localtime(it.used_s)),
            ", ".join(f"{rate.batches_per_s:.3g} on {rate.profile}" for rate in rates),
            it.totals and f"{median(it.totals):,.0f}",
            it.restart_s and f"{it.restart_s:.0f} s",
            needs_mib and f"{needs_mib:,} MiB",
        )
        table.add_row(*(Text(str(cell or "-")) for cell in cells))
    return table
