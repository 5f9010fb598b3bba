"""Finds the best layout of jobs on one GPU, by dynamic programming over the placements that the driver allows.

A table holds, for every set of slots, the highest total score that the jobs added so far can reach within that set.
Adding a job is one vectorised step, and many GPUs can take that step at once.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel, Place, slot_mask

Values = NDArray[np.float64]
NEVER = -np.inf  # the score of something that is not allowed
_MANY_GPUS = 10  # from here on, one step for each place is quicker than one large step


class Grid:
    """A GPU model's places, numbered. In its bit masks, slots that are always allocated together share one bit."""

    def __init__(self, model: GpuModel) -> None:
        self.model = model
        self.places = [(size, start) for size, it in enumerate(model.profiles) for start in it.starts[: it.max_count]]
        self._unit = math.gcd(*(n for size, start in self.places for n in (start, model.profiles[size].slots)))
        self._numbers = {(model.profiles[size].name, start): n for n, (size, start) in enumerate(self.places)}
        self.sizes = np.array([size for size, _ in self.places])
        self.masks = [self.compressed(model.profiles[size].mask(start)) for size, start in self.places]
        self.all = max(self.masks)
        self.sets = np.arange(self.all + 1)
        masks = np.array(self.masks)[:, None]
        self.fits = self.sets & masks == masks
        # A place that does not fit leads to an extra last entry of the table, which is NEVER.
        self._rest = np.where(self.fits, self.sets & ~masks, self.all + 1)
        runs = [(mask & -mask, 1 << mask.bit_count()) for mask in self.masks]
        self._shapes = [((self.all + 1) // (below * within), within, below) for below, within in runs]

    def compressed(self, slots: int) -> int:
        groups = range(-(-self.model.whole.slots // self._unit))
        return sum(1 << bit for bit in groups if slots & slot_mask(bit * self._unit, self._unit))

    def number(self, place: Place) -> int:
        return self._numbers[place.profile, place.start]

    def place(self, gpu_id: GpuId, number: int) -> Place:
        size, start = self.places[number]
        return Place(*gpu_id, self.model.profiles[size].name, start)

    def table(self, unused: Values | float = 0.0) -> Values:
        """The table for no jobs. `unused` is the score of each set of slots when it is left free."""
        table = np.full(self.all + 2, NEVER)
        table[:-1] = unused
        return table

    def added(self, table: Values, score: Values, left_out: Values | float) -> Values:
        """The table with one more job, which has a score for each place. A further last axis handles many GPUs."""
        result = np.add(table, left_out, order="C")
        if table.ndim > 1 and table.shape[1] >= _MANY_GPUS:
            # A place is a run of bits, so the sets with all of it and with none of it are two views of the table.
            for place, shape in enumerate(self._shapes):
                with_it = result[:-1].reshape(*shape, -1)[:, -1]
                np.maximum(with_it, table[:-1].reshape(*shape, -1)[:, 0] + score[place], out=with_it)
            return result
        options = table[self._rest]
        options += score[:, None]
        np.maximum(result[:-1], options.max(axis=0), out=result[:-1])
        return result

    def best(
        self, scores: Sequence[Values], left_out: Sequence[float], within: int, unused: Values | float = 0.0
    ) -> tuple[float, list[int | None]]:
        """The highest total score, and the number of each job's place in that layout, or None if it is left out."""
        tables = [self.table(unused)]
        for score, absent in zip(scores, left_out, strict=True):
            tables.append(self.added(tables[-1], score, absent))
        total = float(tables[-1][within])
        chosen: list[int | None] = [None] * len(scores)
        for job in reversed(range(len(scores))):
            options = tables[job][self._rest[:, within]] + scores[job]
            number = int(options.argmax())
            if options[number] > tables[job][within] + left_out[job]:
                chosen[job], within = number, within & ~self.masks[number]
        return total, chosen


@lru_cache(maxsize=64)
def grid_of(model: GpuModel) -> Grid:
    return Grid(model)
