"""Lays out one GPU at a time, always the one that gains most, until none gains.

A GPU's best layout draws on its own jobs, on those that wait, and on those that would be better off leaving another.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.snapshot import Gpu
from slurm_miso.policies.adaptive.worth import P, Worth
from slurm_miso.policies.draft import Draft, Step
from slurm_miso.policies.packing import NEVER, Grid, Values, grid_of

_LEAST_GAIN = 1e-6
_TIDY = 1e-8  # for each compute slice that free slots could still hold: enough to break ties
_MAX_STEPS = 100  # bounds a tick when a large cluster starts cold; the next one goes on


@lru_cache(maxsize=64)
def _unused(model: GpuModel) -> Values:
    """Prefers layouts that strand no compute slice, and leave the free slots in one piece."""
    grid = grid_of(model)
    computes = np.array([model.profiles[size].compute for size in grid.sizes], float)
    table = grid.table()
    for _ in range(model.whole.compute):
        table = grid.added(table, computes + 0.01 * computes**2, 0.0)
    largest = (grid.fits * computes[:, None]).max(axis=0) / model.whole.compute
    return _TIDY * table[:-1] + P["free"] * largest ** P.get("fp", 0.5)


class _Fleet:
    """The open GPUs of one model, with a column of each array for each."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.gpus, self.model, self.grid = gpus, gpus[0].model, grid_of(gpus[0].model)
        self.own = np.zeros((self.grid.all + 1, len(gpus)))  # the most that its own jobs make of each set of slots
        self.present = np.zeros(len(gpus))
        self.within = np.zeros(len(gpus), int)
        self.spent = np.zeros(len(gpus), bool)  # it was solved, and the gain that it promised was not to be had


class Search:
    def __init__(self, draft: Draft, worth: Worth, reserved: Mapping[GpuId, int]) -> None:
        self._draft, self._worth, self._reserved = draft, worth, reserved
        self._jobs = draft.snapshot.jobs
        self._held = worth.hope.copy()  # each job's worth where the draft has it
        self._may_leave = worth.free.copy()
        for gpu in draft.snapshot.gpus:
            if not gpu.open:
                self._may_leave[[worth.rows[job.id] for job in draft.residents[gpu.id]]] = False
        by_model: dict[GpuModel, list[Gpu]] = {}
        for gpu in draft.snapshot.gpus:
            if gpu.open:
                by_model.setdefault(gpu.model, []).append(gpu)
        self._fleets = [_Fleet(gpus) for gpus in by_model.values()]
        self._columns = {gpu.id: (fleet, n) for fleet in self._fleets for n, gpu in enumerate(fleet.gpus)}
        self._places: dict[GpuModel, Values] = {fleet.model: self._worth_in_places(fleet) for fleet in self._fleets}
        self._left_out = np.where(worth.overdue, NEVER, worth.evict + worth.hope)
        self._eligible: dict[str, NDArray[np.bool_]] = {}
        for fleet in self._fleets:
            self._tabulate(fleet, range(len(fleet.gpus)))

    def _worth_in_places(self, fleet: _Fleet) -> Values:
        return self._worth.entering[fleet.model][:, fleet.grid.sizes]

    def _own(self, gpu: Gpu, grid: Grid) -> tuple[list[int], Values, list[int], int]:
        """The rows of the GPU's movable jobs, their worth in each place, their places, and the slots open to them."""
        draft, rows, at, fixed = self._draft, [], [], grid.compressed(gpu.blocked) if gpu.blocked else 0
        homes = []
        reserved = grid.compressed(self._reserved[gpu.id]) if gpu.id in self._reserved else 0
        for job in draft.residents[gpu.id]:
            row, place = self._worth.rows[job.id], draft.place_of(job)
            assert place
            number = grid.number(place)
            if not self._may_leave[row] or grid.masks[number] & reserved:
                fixed |= grid.masks[number]
                self._may_leave[row] = False
                continue
            if job.place and (job.place is place or job.place.gpu_id == gpu.id):
                homes.append((len(rows), row, number if job.place is place else grid.number(job.place)))
            rows.append(row)
            at.append(number)
        worths = self._places[gpu.model][rows]
        staying = self._worth.staying[gpu.model]
        for position, row, number in homes:
            worths[position, number] = staying[row, grid.places[number][0]]
        return rows, worths, at, grid.all & ~fixed & ~reserved

    def _tabulate(self, fleet: _Fleet, columns: Sequence[int]) -> None:
        grid, unused = fleet.grid, _unused(fleet.model)
        owns = sorted(((n, *self._own(fleet.gpus[n], grid)) for n in columns), key=lambda it: -len(it[1]))
        depth = len(owns[0][1])
        worths = np.full((depth, len(grid.places), len(owns)), NEVER)
        left_out = np.zeros((depth, len(owns)))
        counts = [0] * depth
        for position, (n, rows, own_worths, at, within) in enumerate(owns):
            free, present = within, 0.0
            for level, (row, number) in enumerate(zip(rows, at, strict=True)):
                self._held[row] = held = own_worths[level, number]
                left_out[level, position] = self._left_out[row]
                free, present = free & ~grid.masks[number], present + held
                counts[level] += 1
            worths[: len(rows), :, position] = own_worths
            fleet.within[n], fleet.present[n], fleet.spent[n] = within, present + unused[free], False
        tables = np.repeat(grid.table()[:, None], len(owns), axis=1)
        for level, count in enumerate(counts):
            tables[:, :count] = grid.added(tables[:, :count], worths[level, :, :count], left_out[level, :count])
        order = [n for n, *_ in owns]
        inside = grid.sets[:, None] & ~fleet.within[order] == 0
        fleet.own[:, order] = np.where(inside, tables[:-1], NEVER)

    def _callers(self, model: GpuModel, allowed: NDArray[np.bool_]) -> list[int]:
        """For each size, as many of the jobs that would gain most from it as a GPU has such slices."""
        gains = self._worth.entering[model] - (self._held * (1 - P["vac"]))[:, None]
        gains[~allowed] = NEVER
        rows: set[int] = set()
        for size, profile in enumerate(model.profiles):
            column = gains[:, size]
            count = min(profile.max_count, len(column))
            best = np.argpartition(-column, count - 1)[:count]
            rows.update(best[column[best] > _LEAST_GAIN].tolist())
        return sorted(rows)

    def _most_promising(self) -> tuple[_Fleet, int] | None:
        """By a gain that leaves out nodes, CPUs, RAM and quotas, and so may prove smaller."""
        best, best_gain = None, _LEAST_GAIN
        for fleet in self._fleets:
            grid, table = fleet.grid, fleet.grid.table(_unused(fleet.model))
            for row in self._callers(fleet.model, self._may_leave):
                table = grid.added(table, self._places[fleet.model][row] - self._held[row] * (1 - P["vac"]), 0.0)
            gains = (fleet.own + table[fleet.within & ~grid.sets[:, None]]).max(axis=0) - fleet.present
            gains[fleet.spent] = NEVER
            column = int(gains.argmax())
            if gains[column] > best_gain:
                best, best_gain = (fleet, column), gains[column]
        return best

    def improve(self) -> bool:
        """False if it stopped early."""
        steps = 0
        while steps < _MAX_STEPS:
            if not (found := self._most_promising()):
                return True
            fleet, column = found
            if changes := self._solve(fleet, column):
                self._apply(changes, fleet.gpus[column].id)
                steps += 1
            else:
                fleet.spent[column] = True
        return False

    def _allowed_on(self, gpu: Gpu) -> NDArray[np.bool_]:
        if gpu.node not in self._eligible:
            self._eligible[gpu.node] = np.array([job.nodes is None or gpu.node in job.nodes for job in self._jobs])
        return self._may_leave & self._eligible[gpu.node]

    def _solve(self, fleet: _Fleet, column: int) -> list[Step]:
        gpu, grid = fleet.gpus[column], fleet.grid
        rows, own_worths, _, within = self._own(gpu, grid)
        allowed = self._allowed_on(gpu)
        allowed[rows] = False
        if P['nomig'] and rows:
            allowed &= self._held == 0
        while True:
            callers = self._callers(fleet.model, allowed)
            worths = [*own_worths, *(self._places[fleet.model][callers] - self._held[callers, None] * (1 - P["vac"]))]
            left_out = [*self._left_out[rows], *[0.0] * len(callers)]
            total, chosen = grid.best(worths, left_out, within, _unused(fleet.model))
            if total <= fleet.present[column] * (1 + P['rel']) + _LEAST_GAIN:
                return []
            steps = [
                (self._jobs[row], None if number is None else grid.place(gpu.id, number))
                for position, (row, number) in enumerate(zip([*rows, *callers], chosen, strict=True))
                if number is not None or position < len(rows)
            ]
            if not self._draft.lacks(steps):
                return steps
            return []

    def _apply(self, steps: Sequence[Step], gpu_id: GpuId) -> None:
        touched = {gpu_id} | {place.gpu_id for job, _ in steps if (place := self._draft.place_of(job))}
        for job, place in steps:
            self._draft.put(job, place, "")
            self._held[self._worth.rows[job.id]] = self._worth.hope[self._worth.rows[job.id]]
        for fleet in self._fleets:
            if columns := [n for owner, n in map(self._columns.__getitem__, sorted(touched)) if owner is fleet]:
                self._tabulate(fleet, columns)
