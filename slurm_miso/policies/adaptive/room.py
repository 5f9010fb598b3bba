"""What one GPU can gain: by rearranging its own jobs, or by making room for one more job of each size.

The answer depends only on the GPU's jobs and their scores, and scores change in steps. So it is computed once, and
looked up for as long as the GPU stays as it is.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_miso.policies.packing import NEVER, Grid, Values

_FREE_SLOT_SCORE = 1e-8  # a tie-breaker, for each compute slice that the free slots could still hold
_CACHED_ROOMS, _CACHED_TABLES = 1 << 13, 1 << 12
ELSEWHERE = -1

# A movable job: its `packed_scores`, the number of its place in the plan so far, and that of the place in which it
# needs no restart, or ELSEWHERE. A plain tuple, since every plan makes and hashes one for each job.
Resident = tuple[bytes, int, int]


class Room(NamedTuple):
    resident_scores: tuple[float, ...]  # in the plan so far
    present: float  # the GPU's score in the plan so far
    # The change in that score if a slice of each size is left free, and last, if none is.
    gains: Values


def packed_scores(entering: Values, staying: Values, unplaced: Values) -> list[bytes]:
    """Each job's scores as one value that can be hashed."""
    table = np.concatenate((entering, staying, unplaced[:, None]), axis=1)
    packed: list[bytes] = np.frombuffer(table.tobytes(), f"V{table.shape[1] * table.itemsize}").tolist()
    return packed


def best_layout(
    grid: Grid, within: int, residents: tuple[Resident, ...], newcomers: Sequence[Values]
) -> tuple[float, list[int | None]]:
    """As `Grid.best`, for the residents and then the newcomers, which are given by their choices."""
    tables = [_table_of(grid, residents[:count]) for count in range(len(residents) + 1)]
    return grid.best([*(_choices(grid, it) for it in residents), *newcomers], within, tables)


def _choices(grid: Grid, resident: Resident) -> Values:
    """The job's score in each place, and last, if it is left out."""
    packed, _, origin = resident
    return np.frombuffer(packed).take(_columns(grid, origin))


@lru_cache(maxsize=1024)
def _columns(grid: Grid, origin: int) -> NDArray[np.int_]:
    """Where the score of each choice is among a job's packed scores."""
    sizes = len(grid.model.profiles)
    columns = np.append(grid.sizes, 2 * sizes)
    if origin != ELSEWHERE:
        columns[origin] += sizes
    return columns


@lru_cache(maxsize=64)
def _empty_table(grid: Grid) -> Values:
    """A small score for each set of free slots. It favours sets that are contiguous and waste no compute slice."""
    computes = np.array([grid.model.profiles[size].compute for size in grid.sizes], float)
    table = grid.table()
    for _ in range(grid.model.whole.compute):
        table = grid.added(table, np.append(computes + 0.01 * computes**2, 0.0))
    return _FREE_SLOT_SCORE * table


@lru_cache(maxsize=_CACHED_TABLES)
def _table_of(grid: Grid, residents: tuple[Resident, ...]) -> Values:
    """A new job is added last, and changes more often than the others, so the tables without it are worth keeping."""
    if not residents:
        return _empty_table(grid)
    return grid.added(_table_of(grid, residents[:-1]), _choices(grid, residents[-1]))


@lru_cache(maxsize=_CACHED_ROOMS)
def room_on(grid: Grid, within: int, residents: tuple[Resident, ...]) -> Room:
    """`within` are the slots that are not blocked, reserved, or held by a job that cannot be moved."""
    free, scores = within, []
    for packed, number, origin in residents:
        scores.append(memoryview(packed).cast("d")[_columns(grid, origin).item(number)])
        free &= ~grid.masks[number]
    present = sum(scores) + _empty_table(grid).item(free)
    last = _choices(grid, residents[-1]) if residents else np.append(np.full(len(grid.masks), NEVER), 0.0)
    best = grid.best_beside_each_size(_table_of(grid, residents[:-1]), last, within)
    return Room(tuple(scores), present, best - present)
