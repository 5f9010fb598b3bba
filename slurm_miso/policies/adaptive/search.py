"""Finds the layout with the highest total score. This is where each job's size and place are finally chosen.

The search repeatedly re-plans the one GPU whose score would rise most, until no GPU gains and no swap of two jobs does.
A GPU's best layout is made from its residents and from candidates: waiting jobs, and jobs that would gain by leaving
another GPU. Each step raises the total, so the search ends, and planning again after a plan is carried out changes
nothing.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.snapshot import Gpu
from slurm_miso.policies.adaptive.job_table import Flags
from slurm_miso.policies.adaptive.scoring import Scores
from slurm_miso.policies.builder import PlanBuilder, Step
from slurm_miso.policies.packing import NEVER, Values, grid_of

_MIN_GAIN = 1e-6
_FREE_SLOT_SCORE = 1e-8  # a tie-breaker, for each compute slice that the free slots could still hold
_SINGLE_DROPS = 4  # after this many, a long queue of similar candidates is dropped together
_MAX_STEPS = 100  # limits the length of a tick when a large cluster starts empty; the next tick continues

_Whereabouts = tuple[frozenset[str] | None, frozenset[GpuId]]  # a job's `nodes` and `barred_gpus`


@lru_cache(maxsize=64)
def _free_slot_scores(model: GpuModel) -> Values:
    """A small score for each set of free slots. It favours sets that are contiguous and waste no compute slice."""
    grid = grid_of(model)
    computes = np.array([model.profiles[size].compute for size in grid.sizes], float)
    table = grid.table()
    for _ in range(model.whole.compute):
        table = grid.added(table, computes + 0.01 * computes**2, 0.0)
    return _FREE_SLOT_SCORE * table[:-1]


class _Residents(NamedTuple):
    """A GPU's movable jobs."""

    positions: list[tuple[int, int, int]]  # each job's row, its place in the plan, and its present place here or -1
    within: int  # the slots that they may occupy
    free: int  # the slots that no job occupies


class _GpuGroup:
    """The open GPUs of one model, as arrays with one column for each GPU."""

    def __init__(self, gpus: Sequence[Gpu], scores: Scores) -> None:
        self.gpus, self.model, self.grid = gpus, gpus[0].model, grid_of(gpus[0].model)
        self.entering, self.staying = scores.entering[self.model], scores.staying[self.model]
        # The best score that each GPU's residents can reach in each set of slots.
        self.resident_scores = np.zeros((self.grid.all + 1, len(gpus)))
        self.present = np.zeros(len(gpus))  # its score in the plan so far
        self.within = np.zeros(len(gpus), int)
        self.exhausted = np.zeros(len(gpus), bool)  # solved exactly, and found to have no gain
        self.size_of = np.full(len(self.entering), -1)  # for each movable job that is on one of these GPUs

    def place_scores(self, rows: NDArray[np.int_], origins: NDArray[np.int_]) -> Values:
        """Each job's score in each place. `origins` are their present places, which need no restart, or -1."""
        by_place = self.entering[rows][:, self.grid.sizes]
        home = np.flatnonzero(origins >= 0)
        by_place[home, origins[home]] = self.staying[rows[home], self.grid.sizes[origins[home]]]
        return by_place


class Search:
    def __init__(self, builder: PlanBuilder, scores: Scores, reserved: Mapping[GpuId, int]) -> None:
        self._builder, self._scores, self._reserved = builder, scores, reserved
        self._jobs, self._rows = builder.snapshot.jobs, scores.table.rows
        self._kept_slots, self._barred_from_kept = scores.feasibility.kept_slots, scores.feasibility.barred_from_kept
        self._current = np.where(scores.table.waiting, scores.unplaced, 0.0)  # in the plan so far
        self._may_leave = scores.feasibility.may_move.copy()
        by_model: dict[GpuModel, list[Gpu]] = {}
        for gpu in builder.snapshot.gpus:
            if gpu.open:
                by_model.setdefault(gpu.model, []).append(gpu)
            else:
                self._may_leave[[self._rows[job.id] for job in builder.residents[gpu.id]]] = False
        self._groups = [_GpuGroup(gpus, scores) for gpus in by_model.values()]
        self._columns = {gpu.id: (group, n) for group in self._groups for n, gpu in enumerate(group.gpus)}
        for group in self._groups:
            self._tabulate(group, range(len(group.gpus)))

    def improve(self) -> bool:
        """Returns false if the search was cut off before it converged."""
        for _ in range(_MAX_STEPS):
            steps = self._best_layout() or self._best_swap()
            if not steps:
                return True
            self._apply(steps)
        return False

    def _residents(self, group: _GpuGroup, gpu: Gpu) -> _Residents:
        grid, positions = group.grid, []
        closed = gpu.blocked | self._reserved.get(gpu.id, 0)
        closed = held = closed and grid.compressed(closed)
        for job in self._builder.residents[gpu.id]:
            row, place = self._rows[job.id], self._builder.place_of(job)
            assert place
            number = grid.number(place)
            held |= grid.masks[number]
            # A job that may not borrow stays put on a GPU with kept slots, or it could be moved into them.
            is_confined = row in self._barred_from_kept and gpu.id in self._kept_slots
            if not self._may_leave[row] or grid.masks[number] & closed or is_confined:
                closed |= grid.masks[number]
                self._may_leave[row] = False
            elif job.place is place:
                positions.append((row, number, number))
            else:
                origin = grid.number(job.place) if job.place and job.place.gpu_id == gpu.id else -1
                positions.append((row, number, origin))
        return _Residents(positions, grid.all & ~closed, grid.all & ~held)

    def _tabulate(self, group: _GpuGroup, columns: Sequence[int]) -> None:
        """Recomputes the arrays of these GPUs."""
        grid = group.grid
        # With the fullest GPUs first, each step of the dynamic programme applies to a prefix of the columns.
        by_gpu = [(n, self._residents(group, group.gpus[n])) for n in columns]
        by_gpu.sort(key=lambda it: -len(it[1].positions))
        order = [n for n, _ in by_gpu]
        positions = [
            (gpu, level, *position)
            for gpu, (_, residents) in enumerate(by_gpu)
            for level, position in enumerate(residents.positions)
        ]
        gpus, levels, rows, at, origins = np.array(positions, int).reshape(-1, 5).T
        by_place = group.place_scores(rows, origins)
        self._current[rows] = by_place[np.arange(len(rows)), at]
        group.size_of[rows] = grid.sizes[at]
        unused = _free_slot_scores(group.model)[[residents.free for _, residents in by_gpu]]
        group.present[order] = unused + np.bincount(gpus, self._current[rows], len(by_gpu))
        group.within[order], group.exhausted[order] = [residents.within for _, residents in by_gpu], False
        tables = np.repeat(grid.table()[:, None], len(by_gpu), axis=1)
        for level in range(len(by_gpu[0][1].positions)):
            here = np.flatnonzero(levels == level)
            tables[:, : len(here)] = grid.added(
                tables[:, : len(here)].copy(), by_place[here].T, self._scores.unplaced[rows[here]]
            )
        group.resident_scores[:, order] = np.where(grid.sets[:, None] & ~group.within[order] == 0, tables[:-1], NEVER)

    def _candidates(self, group: _GpuGroup, allowed: Flags) -> tuple[list[int], Values]:
        """The jobs that gain most from each size, up to the number of such slices on one GPU; and their gains."""
        among = np.flatnonzero(allowed)
        gains = group.entering[among].T - self._current[among]
        chosen: set[int] = set()
        for of_size, profile in zip(gains, group.model.profiles, strict=True):
            gaining = (of_size > _MIN_GAIN).nonzero()[0]
            if len(gaining) > profile.max_count:
                gaining = gaining[np.argpartition(-of_size[gaining], profile.max_count)[: profile.max_count]]
            chosen.update(gaining.tolist())
        return among[sorted(chosen)].tolist(), gains[:, sorted(chosen)][group.grid.sizes].T

    def _gain_bounds(self, group: _GpuGroup) -> Values:
        """An upper bound on each GPU's gain. It ignores nodes, CPUs, RAM and quotas."""
        grid, table = group.grid, group.grid.table(_free_slot_scores(group.model))
        for gains in self._candidates(group, self._may_leave)[1]:
            table = grid.added(table, gains, 0.0)
        totals: Values = (group.resident_scores + table[group.within & ~grid.sets[:, None]]).max(axis=0)
        return np.where(group.exhausted, NEVER, totals - group.present)

    def _best_layout(self) -> list[Step]:
        promising = []
        for group in self._groups:
            gains = self._gain_bounds(group)
            promising += [(gains[n], group, n) for n in np.flatnonzero(gains > _MIN_GAIN).tolist()]
        for _, group, n in sorted(promising, key=lambda it: -it[0]):
            if steps := self._solve(group, n):
                return steps
            group.exhausted[n] = True
        return []

    def _solve(self, group: _GpuGroup, column: int) -> list[Step]:
        """One GPU's best layout. While it exceeds a limit, the candidate that gains least is dropped."""
        gpu, grid = group.gpus[column], group.grid
        residents = self._residents(group, gpu)
        rows, _, origins = np.array(residents.positions, int).reshape(-1, 3).T
        allowed = self._may_leave & self._jobs_that_fit_on(gpu.id)
        allowed[rows] = False
        for attempt in count():
            candidates, gains = self._candidates(group, allowed)
            if kept := self._kept_slots.get(gpu.id):
                barred = np.array([row in self._barred_from_kept for row in candidates], bool)
                gains[np.ix_(barred, np.array(grid.masks) & grid.compressed(kept) > 0)] = NEVER
            left_out = [*self._scores.unplaced[rows], *[0.0] * len(candidates)]
            total, chosen = grid.best(
                [*group.place_scores(rows, origins), *gains],
                left_out,
                residents.within,
                _free_slot_scores(group.model),
            )
            if total <= group.present[column] + _MIN_GAIN:
                return []
            places = [None if number is None else grid.place(gpu.id, number) for number in chosen]
            steps: list[Step] = [(self._jobs[row], place) for row, place in zip(rows, places, strict=False)]
            arriving = [(row, place) for row, place in zip(candidates, places[len(rows) :], strict=True) if place]
            steps += [(self._jobs[row], place) for row, place in arriving]
            if not self._builder.exceeds_limits(steps):
                return steps
            if not arriving:
                return []
            ranked = [
                row for _, row in sorted((group.entering[it].max() - self._current[it], it) for it, _ in arriving)
            ]
            if attempt >= _SINGLE_DROPS:
                allowed &= ~self._needs_as_much_as(ranked[0])
                allowed[ranked[1:]] = True
            allowed[ranked[0]] = False
        return []

    def _needs_as_much_as(self, row: int) -> Flags:
        """The jobs that would exceed the same limit in this one's place."""
        cpus, ram_mib, _, _ = self._needs
        quotas = self._jobs[row].quotas
        under_the_same = np.array([job.quotas == quotas for job in self._jobs]) if quotas else True
        found: Flags = (cpus >= cpus[row]) & (ram_mib >= ram_mib[row]) & under_the_same
        return found

    @cached_property
    def _needs(self) -> tuple[Values, Values, list[_Whereabouts], list[int]]:
        """Each job's CPUs and RAM, the distinct limits on where jobs may run, and the index of each job's."""
        kinds: dict[_Whereabouts, int] = {}
        kind_of = [kinds.setdefault((job.nodes, job.barred_gpus), len(kinds)) for job in self._jobs]
        cpus, ram_mib = np.array([(job.cpus, job.ram_mib) for job in self._jobs], float).T
        return cpus, ram_mib, list(kinds), kind_of

    def _jobs_that_fit_on(self, gpu_id: GpuId) -> Flags:
        node = gpu_id[0]
        cpus, ram_mib, kinds, kind_of = self._needs
        free_cpus, free_ram_mib = self._builder.free_on(node)
        has_room = (cpus <= free_cpus) & (ram_mib <= free_ram_mib)
        has_room[self._scores.priority.escalated] = True  # they may take the CPUs of jobs that they evict
        if free_cpus < np.inf:
            has_room[[self._rows[job.id] for job in self._builder.on_node(node)]] = True
        eligible: Flags = np.array(
            [(nodes is None or node in nodes) and gpu_id not in barred for nodes, barred in kinds]
        )
        return has_room & (eligible[kind_of] if len(kinds) > 1 else eligible[0])

    def _best_swap(self) -> list[Step]:
        """Finds two jobs that gain by trading places, which re-planning one GPU at a time cannot see."""
        for group in self._groups:
            rows = np.flatnonzero(self._may_leave & (group.size_of >= 0))
            if len(rows) < 2:
                continue
            is_on = group.size_of[rows, None] == np.arange(group.entering.shape[1])
            gains = np.where(is_on[:, :, None], (group.entering[rows] - self._current[rows, None])[:, None, :], NEVER)
            best, who = gains.max(axis=0), rows[gains.argmax(axis=0)]  # by the size left and the size taken
            for left, taken in np.argwhere(np.triu(best + best.T > _MIN_GAIN, 1)):
                one, other = self._jobs[who[left, taken]], self._jobs[who[taken, left]]
                steps = [(one, self._builder.place_of(other)), (other, self._builder.place_of(one))]
                may = all(
                    place and self._builder.may_use(job, self._builder.gpus[place.gpu_id]) for job, place in steps
                )
                if (
                    may
                    and not self._barred_from_kept & {who[left, taken], who[taken, left]}
                    and not self._builder.exceeds_limits(steps)
                ):
                    return steps
        return []

    def _apply(self, steps: Sequence[Step]) -> None:
        touched = {it.gpu_id for job, place in steps for it in (place, self._builder.place_of(job)) if it}
        before = self._current.copy()
        for job, place in steps:
            row = self._rows[job.id]
            self._builder.assign(job, place, "")
            self._current[row] = self._scores.unplaced[row]
            for group in self._groups:
                group.size_of[row] = -1
        for group in self._groups:
            if columns := [n for owner, n in map(self._columns.__getitem__, sorted(touched)) if owner is group]:
                self._tabulate(group, columns)
        if any(job.nodes is not None and place for job, place in steps) and (self._current < before).any():
            # A job that gave way to one with no other choice may now gain from a GPU that was of no use before.
            for group in self._groups:
                group.exhausted[:] = False
