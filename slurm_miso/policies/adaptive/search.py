"""Lays out one GPU at a time, always the one that gains most, until none gains and no two jobs gain by swapping.

A GPU's best layout draws on its own jobs and on callers: jobs that wait, or would be better off leaving another GPU.
Each step raises the sum of all worths, so the search ends, and a plan that has been carried out asks for no more.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.snapshot import Gpu
from slurm_miso.policies.adaptive.worth import Flags, Worth
from slurm_miso.policies.builder import PlanBuilder, Step
from slurm_miso.policies.packing import NEVER, Values, grid_of

_LEAST_GAIN = 1e-6
_TIDY = 1e-8  # for each compute slice that the free slots could still hold: enough to break ties
_MAX_STEPS = 100  # bounds a tick when a large cluster starts cold; the next one goes on


@lru_cache(maxsize=64)
def _unused(model: GpuModel) -> Values:
    """Prefers layouts that strand no compute slice, and leave the free slots in one piece."""
    grid = grid_of(model)
    computes = np.array([model.profiles[size].compute for size in grid.sizes], float)
    table = grid.table()
    for _ in range(model.whole.compute):
        table = grid.added(table, computes + 0.01 * computes**2, 0.0)
    return _TIDY * table[:-1]


class _Own(NamedTuple):
    """A GPU's movable jobs."""

    seats: list[tuple[int, int, int]]  # each one's row, its place in the builder, and its place before, or -1
    within: int  # the slots that are open to them
    free: int


class _Fleet:
    """The open GPUs of one model, with a column of each array for each."""

    def __init__(self, gpus: Sequence[Gpu], worth: Worth) -> None:
        self.gpus, self.model, self.grid = gpus, gpus[0].model, grid_of(gpus[0].model)
        self.entering, self.staying = worth.entering[self.model], worth.staying[self.model]
        self.own = np.zeros((self.grid.all + 1, len(gpus)))  # the most that its own jobs make of each set of slots
        self.present = np.zeros(len(gpus))
        self.within = np.zeros(len(gpus), int)
        self.spent = np.zeros(len(gpus), bool)  # it was solved, and the gain that it promised was not to be had
        self.size_of = np.full(len(self.entering), -1)  # for each movable job that is on one of these GPUs

    def worths(self, rows: NDArray[np.int_], homes: NDArray[np.int_]) -> Values:
        """Of each job, in each place. Only in its home does it need no restart."""
        worths = self.entering[rows][:, self.grid.sizes]
        housed = np.flatnonzero(homes >= 0)
        worths[housed, homes[housed]] = self.staying[rows[housed], self.grid.sizes[homes[housed]]]
        return worths


class Search:
    def __init__(self, builder: PlanBuilder, worth: Worth, reserved: Mapping[GpuId, int]) -> None:
        self._builder, self._worth, self._reserved = builder, worth, reserved
        self._jobs = builder.snapshot.jobs
        self._held = np.where(worth.waits, worth.outside, 0.0)  # each job's worth where the builder has it
        self._may_leave = worth.free.copy()
        by_model: dict[GpuModel, list[Gpu]] = {}
        for gpu in builder.snapshot.gpus:
            if gpu.open:
                by_model.setdefault(gpu.model, []).append(gpu)
            else:
                self._may_leave[[worth.rows[job.id] for job in builder.residents[gpu.id]]] = False
        self._fleets = [_Fleet(gpus, worth) for gpus in by_model.values()]
        self._columns = {gpu.id: (fleet, n) for fleet in self._fleets for n, gpu in enumerate(fleet.gpus)}
        for fleet in self._fleets:
            self._tabulate(fleet, range(len(fleet.gpus)))

    def improve(self) -> bool:
        """False if it stopped early."""
        for _ in range(_MAX_STEPS):
            steps = self._best_layout() or self._best_swap()
            if not steps:
                return True
            self._apply(steps)
        return False

    def _own(self, fleet: _Fleet, gpu: Gpu) -> _Own:
        grid, seats = fleet.grid, []
        closed = gpu.blocked | self._reserved.get(gpu.id, 0)
        closed = held = closed and grid.compressed(closed)
        for job in self._builder.residents[gpu.id]:
            row, place = self._worth.rows[job.id], self._builder.place_of(job)
            assert place
            number = grid.number(place)
            held |= grid.masks[number]
            could_stray = row in self._worth.barred and gpu.id in self._worth.kept  # into the kept room
            if not self._may_leave[row] or grid.masks[number] & closed or could_stray:
                closed |= grid.masks[number]
                self._may_leave[row] = False
            elif job.place is place:
                seats.append((row, number, number))
            else:
                seats.append((row, number, grid.number(job.place) if job.place and job.place.gpu_id == gpu.id else -1))
        return _Own(seats, grid.all & ~closed, grid.all & ~held)

    def _tabulate(self, fleet: _Fleet, columns: Sequence[int]) -> None:
        grid = fleet.grid
        # The fullest first, so that each step of the tables works on a leading run of the GPUs.
        owns = sorted(((n, self._own(fleet, fleet.gpus[n])) for n in columns), key=lambda it: -len(it[1].seats))
        order = [n for n, _ in owns]
        seats = [(gpu, level, *seat) for gpu, (_, own) in enumerate(owns) for level, seat in enumerate(own.seats)]
        gpus, levels, rows, at, homes = np.array(seats, int).reshape(-1, 5).T
        worths = fleet.worths(rows, homes)
        self._held[rows] = worths[np.arange(len(rows)), at]
        fleet.size_of[rows] = grid.sizes[at]
        unused = _unused(fleet.model)[[own.free for _, own in owns]]
        fleet.present[order] = unused + np.bincount(gpus, self._held[rows], len(owns))
        fleet.within[order], fleet.spent[order] = [own.within for _, own in owns], False
        tables = np.repeat(grid.table()[:, None], len(owns), axis=1)
        for level in range(len(owns[0][1].seats)):
            here = np.flatnonzero(levels == level)
            tables[:, : len(here)] = grid.added(
                tables[:, : len(here)].copy(), worths[here].T, self._worth.outside[rows[here]]
            )
        fleet.own[:, order] = np.where(grid.sets[:, None] & ~fleet.within[order] == 0, tables[:-1], NEVER)

    def _callers(self, fleet: _Fleet, allowed: Flags) -> tuple[list[int], Values]:
        """For each size, as many of the jobs that gain most from it as a GPU has such slices; and their gains."""
        among = np.flatnonzero(allowed)
        gains = fleet.entering[among].T - self._held[among]
        chosen: set[int] = set()
        for of_size, profile in zip(gains, fleet.model.profiles, strict=True):
            gaining = np.flatnonzero(of_size > _LEAST_GAIN)
            if len(gaining) > profile.max_count:
                gaining = gaining[np.argpartition(-of_size[gaining], profile.max_count)[: profile.max_count]]
            chosen.update(gaining.tolist())
        return among[sorted(chosen)].tolist(), gains[:, sorted(chosen)][fleet.grid.sizes].T

    def _promised(self, fleet: _Fleet) -> Values:
        """Each GPU's gain, leaving out nodes, CPUs, RAM and quotas. The true one may be smaller."""
        grid, table = fleet.grid, fleet.grid.table(_unused(fleet.model))
        for gains in self._callers(fleet, self._may_leave)[1]:
            table = grid.added(table, gains, 0.0)
        totals: Values = (fleet.own + table[fleet.within & ~grid.sets[:, None]]).max(axis=0)
        return np.where(fleet.spent, NEVER, totals - fleet.present)

    def _best_layout(self) -> list[Step]:
        promising = []
        for fleet in self._fleets:
            gains = self._promised(fleet)
            promising += [(gains[n], fleet, n) for n in np.flatnonzero(gains > _LEAST_GAIN).tolist()]
        for _, fleet, n in sorted(promising, key=lambda it: -it[0]):
            if steps := self._solve(fleet, n):
                return steps
            fleet.spent[n] = True
        return []

    def _solve(self, fleet: _Fleet, column: int) -> list[Step]:
        gpu, grid = fleet.gpus[column], fleet.grid
        own = self._own(fleet, gpu)
        rows, _, homes = np.array(own.seats, int).reshape(-1, 3).T
        allowed = self._may_leave & self._fit_on(gpu.node)
        allowed[rows] = False
        while True:
            callers, gains = self._callers(fleet, allowed)
            if kept := self._worth.kept.get(gpu.id):
                barred = np.array([row in self._worth.barred for row in callers], bool)
                gains[np.ix_(barred, np.array(grid.masks) & grid.compressed(kept) > 0)] = NEVER
            left_out = [*self._worth.outside[rows], *[0.0] * len(callers)]
            total, chosen = grid.best([*fleet.worths(rows, homes), *gains], left_out, own.within, _unused(fleet.model))
            if total <= fleet.present[column] + _LEAST_GAIN:
                return []
            places = [None if number is None else grid.place(gpu.id, number) for number in chosen]
            steps: list[Step] = [(self._jobs[row], place) for row, place in zip(rows, places, strict=False)]
            coming = [(row, place) for row, place in zip(callers, places[len(rows) :], strict=True) if place]
            steps += [(self._jobs[row], place) for row, place in coming]
            if not self._builder.exceeds_limits(steps):
                return steps
            if not coming:
                return []
            allowed[min((fleet.entering[row].max() - self._held[row], row) for row, _ in coming)[1]] = False

    @cached_property
    def _needs(self) -> tuple[Values, Values, list[frozenset[str] | None], list[int]]:
        """Each job's CPUs and RAM, the distinct sets of nodes, and each job's set."""
        kinds: dict[frozenset[str] | None, int] = {}
        kind_of = [kinds.setdefault(job.nodes, len(kinds)) for job in self._jobs]
        cpus, ram_mib = np.array([(job.cpus, job.ram_mib) for job in self._jobs], float).T
        return cpus, ram_mib, list(kinds), kind_of

    def _fit_on(self, node: str) -> Flags:
        cpus, ram_mib, kinds, kind_of = self._needs
        free_cpus, free_ram_mib = self._builder.free_on(node)
        has_room = (cpus <= free_cpus) & (ram_mib <= free_ram_mib)
        has_room[self._worth.rushed] = True  # it may take the CPUs of the jobs that it puts out
        if free_cpus < np.inf:
            has_room[[self._worth.rows[job.id] for job in self._builder.on_node(node)]] = True
        eligible: Flags = np.array([nodes is None or node in nodes for nodes in kinds])
        return has_room & (eligible[kind_of] if len(kinds) > 1 else eligible[0])

    def _best_swap(self) -> list[Step]:
        """No one GPU sees the gain when two jobs on two of them trade places."""
        for fleet in self._fleets:
            rows = np.flatnonzero(self._may_leave & (fleet.size_of >= 0))
            if len(rows) < 2:
                continue
            is_on = fleet.size_of[rows, None] == np.arange(fleet.entering.shape[1])
            gains = np.where(is_on[:, :, None], (fleet.entering[rows] - self._held[rows, None])[:, None, :], NEVER)
            best, who = gains.max(axis=0), rows[gains.argmax(axis=0)]  # by the size left and the size taken
            for left, taken in np.argwhere(np.triu(best + best.T > _LEAST_GAIN, 1)):
                one, other = self._jobs[who[left, taken]], self._jobs[who[taken, left]]
                steps = [(one, self._builder.place_of(other)), (other, self._builder.place_of(one))]
                may = all(
                    place and self._builder.may_use(job, self._builder.gpus[place.gpu_id]) for job, place in steps
                )
                if (
                    may
                    and not self._worth.barred & {who[left, taken], who[taken, left]}
                    and not self._builder.exceeds_limits(steps)
                ):
                    return steps
        return []

    def _apply(self, steps: Sequence[Step]) -> None:
        touched = {it.gpu_id for job, place in steps for it in (place, self._builder.place_of(job)) if it}
        for job, place in steps:
            row = self._worth.rows[job.id]
            self._builder.assign(job, place, "")
            self._held[row] = self._worth.outside[row]
            for fleet in self._fleets:
                fleet.size_of[row] = -1
        for fleet in self._fleets:
            if columns := [n for owner, n in map(self._columns.__getitem__, sorted(touched)) if owner is fleet]:
                self._tabulate(fleet, columns)
