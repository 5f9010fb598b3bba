"""Finds the best layout of jobs on one GPU, by dynamic programming over the placements that the driver allows.

A table holds, for every set of slots, the highest total score that the jobs added so far can reach within that set.
Adding a job is one vectorised step. A job's *choices* are its score in each place, and last, if it is left out.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel, Place, slot_mask

Values = NDArray[np.float64]
NEVER = -np.inf  # the score of something that is not allowed


class Grid:
    """A GPU model's places, numbered. In its bit masks, a slot at which no place starts shares the bit before it."""

    def __init__(self, model: GpuModel) -> None:
        self.model = model
        self.places = [(size, start) for size, it in enumerate(model.profiles) for start in it.starts[: it.max_count]]
        edges = [*sorted({start for _, start in self.places}), model.whole.slots]
        self._groups = [slot_mask(first, end - first) for first, end in pairwise(edges)]
        self.numbers = {(model.profiles[size].name, start): n for n, (size, start) in enumerate(self.places)}
        self.sizes = np.array([size for size, _ in self.places])
        self.masks = [self.compressed(model.profiles[size].mask(start)) for size, start in self.places]
        self.all = max(self.masks)
        sets, masks = np.arange(self.all + 1), np.array([*self.masks, 0])[:, None]
        self.fits = (sets & masks == masks)[:-1]
        # What each choice leaves of each set. One that does not fit leads to a table's extra last entry, NEVER.
        rest = np.where(sets & masks == masks, sets & ~masks, self.all + 1)
        self._rest = np.pad(rest, ((0, 0), (0, 1)), constant_values=self.all + 1)
        self._rest_of_set = self._rest.T.copy()
        self._rest_after_two = [self._rest.take(rests, axis=1) for rests in self._rest_of_set]
        self._first_of_size = np.searchsorted(self.sizes, np.arange(len(model.profiles) + 1))

    def compressed(self, slots: int) -> int:
        return sum(1 << bit for bit, group in enumerate(self._groups) if slots & group)

    def number(self, place: Place) -> int:
        return self.numbers[place.profile, place.start]

    def place(self, gpu_id: GpuId, number: int) -> Place:
        size, start = self.places[number]
        return Place(*gpu_id, self.model.profiles[size].name, start)

    def table(self) -> Values:
        """The table for no jobs, in which free slots are worth nothing."""
        return np.append(np.zeros(self.all + 1), NEVER)

    def added(self, table: Values, choices: Values) -> Values:
        """The table with one more job."""
        options = table.take(self._rest)
        options += choices[:, None]
        best: Values = np.maximum.reduce(options)
        return best

    def best_beside_each_size(self, table: Values, choices: Values, within: int) -> Values:
        """The best score with one more job, if a slice of each size is left free within these slots, or last, none.

        It needs only a few of the entries that `added` would compute.
        """
        options = table.take(self._rest_after_two[within])
        options += choices[:, None]
        return np.maximum.reduceat(np.maximum.reduce(options), self._first_of_size)

    def best(self, jobs: Sequence[Values], within: int, known: Sequence[Values] = ()) -> tuple[float, list[int | None]]:
        """The highest total score, and the number of each job's place in that layout, or None if it is left out.

        `known` are the tables for none, one and more of the first jobs, as far as the caller has them.
        """
        tables = list(known) or [self.table()]
        for choices in jobs[len(tables) - 1 : -1]:
            tables.append(self.added(tables[-1], choices))
        total, chosen = tables[0].item(within), list[int | None]()
        for table, choices in reversed(list(zip(tables, jobs, strict=False))):
            options = table.take(self._rest_of_set[within]) + choices
            number = int(options.argmax())
            if not chosen:
                total = options.item(number)
            if options[number] > options[-1]:
                chosen.append(number)
                within &= ~self.masks[number]
            else:
                chosen.append(None)
        return total, chosen[::-1]


@lru_cache(maxsize=64)
def grid_of(model: GpuModel) -> Grid:
    return Grid(model)
