"""Finds the layout with the highest total score. This is where each job's size and place are finally chosen.

The search repeatedly re-plans the GPU that would gain most, by itself or from one more job, until no GPU gains and no
swap of two jobs does. A GPU's best layout is made from its residents and from candidates: waiting jobs, and jobs that
would gain by leaving another GPU. Each step raises the total, so the search ends, and planning again after a plan is
carried out changes nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.snapshot import Gpu
from slurm_miso.policies.adaptive.job_table import Flags
from slurm_miso.policies.adaptive.room import ELSEWHERE, Resident, Room, best_layout, packed_scores, room_on
from slurm_miso.policies.adaptive.scoring import Scores
from slurm_miso.policies.builder import PlanBuilder, Step
from slurm_miso.policies.packing import NEVER, Values, grid_of

_MIN_GAIN = 1e-6
_SINGLE_DROPS = 4  # after this many, a long queue of similar candidates is dropped together
_MAX_STEPS = 100  # limits the length of a tick when a large cluster starts empty; the next tick continues

_Whereabouts = tuple[frozenset[str] | None, frozenset[GpuId]]  # a job's `nodes` and `barred_gpus`
# A GPU's movable jobs in the plan so far: their rows, their scores and places, the slots open to them, its room.
_Layout = tuple[list[int], tuple[Resident, ...], int, Room]


class _GpuGroup:
    """The open GPUs of one model."""

    def __init__(self, gpus: Sequence[Gpu], scores: Scores) -> None:
        self.gpus, self.model, self.grid = gpus, gpus[0].model, grid_of(gpus[0].model)
        self.packed = packed_scores(scores.entering[self.model], scores.staying[self.model], scores.unplaced)
        self.entering = scores.entering[self.model].T.copy()  # a row for each size
        self.layouts: dict[int, _Layout] = {}
        self.room_gains = np.empty((len(gpus), len(self.entering) + 1))  # a row for each GPU
        self.exhausted: list[int] = []  # the GPUs that were solved exactly, and found to have no gain
        self.size_of = np.full(len(self.packed), -1)  # for each movable job that is on one of these GPUs


class Search:
    def __init__(self, builder: PlanBuilder, scores: Scores, reserved: Mapping[GpuId, int]) -> None:
        self._builder, self._scores, self._reserved = builder, scores, reserved
        self._jobs, self._rows = builder.snapshot.jobs, scores.table.rows
        self._kept_slots, self._barred_from_kept = scores.feasibility.kept_slots, scores.feasibility.barred_from_kept
        self._may_move = scores.feasibility.may_move.tolist()
        self._is_waiting = scores.table.waiting.copy()  # in the plan so far, as is the next
        # Each job's score. It is infinite for a job that must stay where it is, which thus gains nowhere else.
        self._current = np.where(self._is_waiting, scores.unplaced, np.inf)
        open_gpus = [gpu for gpu in builder.snapshot.gpus if gpu.open]
        by_model = ([gpu for gpu in open_gpus if gpu.model == model] for model in scores.entering)
        self._groups = [_GpuGroup(gpus, scores) for gpus in by_model if gpus]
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

    def _layout(self, group: _GpuGroup, gpu: Gpu) -> _Layout:
        grid, gpu_id, rows, residents = group.grid, (gpu.node, gpu.index), [], []
        closed = gpu.blocked | self._reserved.get(gpu_id, 0)
        closed = closed and grid.compressed(closed)
        for job in self._builder.residents.get(gpu_id, ()):
            row, place = self._rows[job.id], self._builder.place_of(job)
            assert place
            number = grid.numbers[place.profile, place.start]
            # A job that may not borrow stays put on a GPU with kept slots, or it could be moved into them.
            is_confined = row in self._barred_from_kept and gpu_id in self._kept_slots
            if not self._may_move[row] or grid.masks[number] & closed or is_confined:
                closed |= grid.masks[number]
                continue
            origin = number
            if job.place is not place:
                origin = grid.number(job.place) if job.place and job.place.gpu_id == gpu_id else ELSEWHERE
            rows.append(row)
            residents.append((group.packed[row], number, origin))
        within, movable = grid.all & ~closed, tuple(residents)
        return rows, movable, within, room_on(grid, within, movable)

    def _tabulate(self, group: _GpuGroup, columns: Sequence[int]) -> None:
        """Brings the arrays of these GPUs up to date."""
        current, size_of, places = self._current, group.size_of, group.grid.places
        for column in columns:
            rows, residents, _, room = group.layouts[column] = self._layout(group, group.gpus[column])
            group.room_gains[column] = room.gains
            for position, row in enumerate(rows):
                current[row] = room.resident_scores[position]
                size_of[row] = places[residents[position][1]][0]

    def _promising(self, group: _GpuGroup) -> Iterable[tuple[float, _GpuGroup, int]]:
        """Each GPU that may gain, and at most how much. This ignores nodes, CPUs, RAM and quotas."""
        newcomers = np.zeros(group.room_gains.shape[1])
        np.maximum.reduce(group.entering - self._current, axis=1, out=newcomers[:-1])
        bounds = np.maximum.reduce(group.room_gains + newcomers, axis=1)
        if group.exhausted:
            bounds[group.exhausted] = NEVER
        return [(bounds.item(n), group, n) for n in (bounds > _MIN_GAIN).nonzero()[0].tolist()]

    def _best_layout(self) -> list[Step]:
        promising = chain.from_iterable(map(self._promising, self._groups))
        for _, group, n in sorted(promising, key=lambda it: -it[0]):
            if steps := self._solve(group, n):
                return steps
            group.exhausted.append(n)
        return []

    def _candidates(self, group: _GpuGroup, room: Room, gains: Values) -> list[int] | None:
        """The jobs that may enter a GPU, given what each would gain from each size. None if the GPU cannot gain."""
        firsts, room_gains = enumerate(gains.argmax(axis=1).tolist()), room.gains.tolist()
        chosen = {row for size, row in firsts if gains.item(size, row) + room_gains[size] > _MIN_GAIN}
        if not chosen and room_gains[-1] <= _MIN_GAIN:
            return None
        waiting = self._is_waiting.nonzero()[0]
        if len(waiting) > len(chosen):  # several of them together may do better than the best one
            of_waiting = gains.take(waiting, axis=1)
            orders = np.argsort(-of_waiting, axis=1, kind="stable")[:, : group.model.whole.compute].tolist()
            for size, profile in enumerate(group.model.profiles):
                if room_gains[size] > NEVER:
                    best = orders[size][: profile.max_count]
                    chosen.update(waiting.item(it) for it in best if of_waiting.item(size, it) > _MIN_GAIN)
        return sorted(chosen)

    def _solve(self, group: _GpuGroup, column: int) -> list[Step]:
        """One GPU's best layout. While it exceeds a limit, the candidate that gains least is dropped."""
        gpu, grid, (rows, residents, within, room) = group.gpus[column], group.grid, group.layouts[column]
        allowed = self._jobs_that_fit_on(gpu.id)
        allowed[rows] = False
        for attempt in count():
            gains = np.where(allowed, group.entering - self._current, NEVER)
            candidates = self._candidates(group, room, gains)
            if candidates is None:
                return []
            choices = np.zeros((len(candidates), len(grid.masks) + 1))
            choices[:, :-1] = gains.take(candidates, axis=1).take(grid.sizes, axis=0).T
            if kept := self._kept_slots.get(gpu.id):
                barred = np.array([row in self._barred_from_kept for row in candidates], bool)
                choices[np.ix_(barred, np.array([*grid.masks, 0]) & grid.compressed(kept) > 0)] = NEVER
            total, chosen = best_layout(grid, within, residents, list(choices))
            if total <= room.present + _MIN_GAIN:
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
                row for _, row in sorted((group.entering[:, it].max() - self._current[it], it) for it, _ in arriving)
            ]
            if attempt >= _SINGLE_DROPS:
                allowed &= ~self._needs_as_much_as(ranked[0])
                allowed[ranked[1:]] = True
            allowed[ranked[0]] = False
        return []

    def _needs_as_much_as(self, row: int) -> Flags:
        """The jobs that would exceed the same limit in this one's place."""
        cpus, ram_mib = self._needs
        quotas = self._jobs[row].quotas
        under_the_same = np.array([job.quotas == quotas for job in self._jobs]) if quotas else True
        found: Flags = (cpus >= cpus[row]) & (ram_mib >= ram_mib[row]) & under_the_same
        return found

    @cached_property
    def _needs(self) -> tuple[Values, Values]:
        """Each job's CPUs and RAM."""
        return np.array([job.cpus for job in self._jobs], float), np.array([job.ram_mib for job in self._jobs], float)

    @cached_property
    def _whereabouts(self) -> tuple[list[_Whereabouts], NDArray[np.int_]]:
        """The distinct limits on where jobs may run, and the index of each job's."""
        kinds: dict[_Whereabouts, int] = {}
        kind_of = [kinds.setdefault((job.nodes, job.barred_gpus), len(kinds)) for job in self._jobs]
        return list(kinds), np.array(kind_of)

    def _jobs_that_fit_on(self, gpu_id: GpuId) -> Flags:
        node, (kinds, kind_of) = gpu_id[0], self._whereabouts
        by_kind = [(nodes is None or node in nodes) and gpu_id not in barred for nodes, barred in kinds]
        eligible: Flags = np.array(by_kind).take(kind_of)
        free_cpus, free_ram_mib = self._builder.free_on(node)
        if free_cpus == np.inf:
            return eligible
        cpus, ram_mib = self._needs
        has_room = (cpus <= free_cpus) & (ram_mib <= free_ram_mib)
        has_room[self._scores.priority.escalated] = True  # they may take the CPUs of jobs that they evict
        has_room[[self._rows[job.id] for job in self._builder.on_node(node)]] = True
        return has_room & eligible

    def _best_swap(self) -> list[Step]:
        """Finds two jobs that gain by trading places, which re-planning one GPU at a time cannot see."""
        for group in self._groups:
            rows = (group.size_of >= 0).nonzero()[0]
            if len(rows) < 2:
                continue
            is_on = group.size_of[rows] == np.arange(len(group.entering))[:, None]
            gains = np.where(is_on[:, None, :], (group.entering - self._current).take(rows, axis=1), NEVER)
            best = np.maximum.reduce(gains, axis=2)  # by the size left and the size taken
            for left, taken in zip(*(best + best.T > _MIN_GAIN).nonzero(), strict=True):
                if left >= taken:
                    continue
                pair = rows.item(gains[left, taken].argmax()), rows.item(gains[taken, left].argmax())
                one, other = self._jobs[pair[0]], self._jobs[pair[1]]
                steps = [(one, self._builder.place_of(other)), (other, self._builder.place_of(one))]
                may = all(
                    place and self._builder.may_use(job, self._builder.gpus[place.gpu_id]) for job, place in steps
                )
                if may and self._barred_from_kept.isdisjoint(pair) and not self._builder.exceeds_limits(steps):
                    return steps
        return []

    @cached_property
    def _columns(self) -> dict[GpuId, tuple[_GpuGroup, int]]:
        return {(gpu.node, gpu.index): (group, n) for group in self._groups for n, gpu in enumerate(group.gpus)}

    def _apply(self, steps: Sequence[Step]) -> None:
        touched = {it.gpu_id for job, place in steps for it in (place, self._builder.place_of(job)) if it}
        before = self._current.copy()
        for job, place in steps:
            row = self._rows[job.id]
            self._builder.assign(job, place, "")
            self._is_waiting[row] = place is None
            self._current[row] = np.inf if place else self._scores.unplaced[row]
            for group in self._groups:
                group.size_of[row] = -1
        for group in self._groups:
            if columns := [n for owner, n in map(self._columns.__getitem__, sorted(touched)) if owner is group]:
                self._tabulate(group, columns)
                group.exhausted = [n for n in group.exhausted if n not in columns]
        if any(job.nodes is not None and place for job, place in steps) and (self._current < before).any():
            # A job that gave way to one with no other choice may now gain from a GPU that was of no use before.
            for group in self._groups:
                group.exhausted = []
