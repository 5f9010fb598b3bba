"""The best way to lay jobs out on one GPU, with real placements.

A table holds, for every set of slots, the most that the jobs added so far can be worth within that set.
Adding a job is one vectorised step, and many GPUs can take that step at once.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel, Place, slot_mask

Values = NDArray[np.float64]
NEVER = -np.inf


class Grid:
    """A model's places. A set of slots is a bit mask here too, but slots that always go together share a bit."""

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

    def compressed(self, slots: int) -> int:
        groups = range(-(-self.model.whole.slots // self._unit))
        return sum(1 << bit for bit in groups if slots & slot_mask(bit * self._unit, self._unit))

    def number(self, place: Place) -> int:
        return self._numbers[place.profile, place.start]

    def place(self, gpu_id: GpuId, number: int) -> Place:
        size, start = self.places[number]
        return Place(*gpu_id, self.model.profiles[size].name, start)

    def table(self, unused: Values | float = 0.0) -> Values:
        """With no jobs yet. `unused` is what each set is worth when it is left free."""
        return np.append(np.broadcast_to(unused, self.all + 1), NEVER)

    def added(self, table: Values, worth: Values, left_out: Values | float) -> Values:
        """`worth` has a row for each place. For many GPUs at once, all three have one more, last axis."""
        result = table + left_out
        options = table[self._rest]
        options += worth[:, None]
        np.maximum(result[:-1], options.max(axis=0), out=result[:-1])
        return result

    def best(
        self, worths: Sequence[Values], left_out: Sequence[float], within: int, unused: Values | float = 0.0
    ) -> tuple[float, list[int | None]]:
        """The greatest total, and each job's place in it."""
        tables = [self.table(unused)]
        for worth, absent in zip(worths, left_out, strict=True):
            tables.append(self.added(tables[-1], worth, absent))
        total = float(tables[-1][within])
        chosen: list[int | None] = [None] * len(worths)
        for job in reversed(range(len(worths))):
            options = tables[job][self._rest[:, within]] + worths[job]
            number = int(options.argmax())
            if options[number] > tables[job][within] + left_out[job]:
                chosen[job], within = number, within & ~self.masks[number]
        return total, chosen


@lru_cache(maxsize=64)
def grid_of(model: GpuModel) -> Grid:
    return Grid(model)
