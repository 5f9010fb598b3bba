"""A quick model of the planner, for histories that are too long to replay with the planner itself.

Slurm is the same as in `simulate_site`. MIG jobs start in order, on the emptiest GPU with room. They are packed for the
first waiting whole-GPU job, and spread out when nothing waits. docs/simulator.md says how close the two come.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache
from itertools import count

import numpy as np

from slurm_miso.errors import MisoError
from slurm_miso.policies.adaptive.feasibility import RESERVED_SHARE
from slurm_miso.policies.borrowing.requests import MAX_QUEUED
from slurm_miso.policies.speed.similar_jobs import SLOWDOWN_MARGIN
from slurm_miso.simulator.whole_site.cards import SlicedCard, SlicedCards, SliceRun
from slurm_miso.simulator.whole_site.description import PINNED_SHARE_OF_GPU, Site, SiteFigures, SiteJob, figures_of
from slurm_miso.simulator.whole_site.node_use import NOTHING, NodeUse
from slurm_miso.simulator.whole_site.slurm_queue import Queued, SlurmQueue

_LOOKAHEAD = 8  # the waiting MIG jobs that may go before one that finds no room


def estimate_site(site: Site, jobs: Sequence[SiteJob], on_finish: Callable[[], object] = lambda: None) -> SiteFigures:
    """Calls `on_finish` once for each job. It ignores `site.policy`, and is exact for `backfill`."""
    site.require_room_for(jobs)
    return _Estimate(site).replay(jobs, on_finish)


class _Estimate:
    def __init__(self, site: Site) -> None:
        self._site, self._model, self._per_node = site, site.setup.model, site.gpus_per_node
        shared = site.setup.gpus - site.dedicated
        self._slurm, self._cards = (
            SlurmQueue(shared, site.gpus_per_node, NodeUse(shared, NOTHING)),
            SlicedCards(self._model),
        )
        for number in range(shared, site.setup.gpus):
            self._cards.add(SlicedCard(number, is_dedicated=True))
        self._shares = [self._model.share(it) for it in self._model.profiles]
        self._curve_of = cache(self._speeds_and_floor)
        self._is_movable = np.zeros((len(self._slurm.free), self._per_node), bool)  # borrowed, with no pinned job
        self._queue: deque[SliceRun] = deque()
        self._changed: dict[SlicedCard, None] = {}
        self._ends: list[tuple[float, int, SliceRun | list[int], int]] = []
        self._sequence, self._now_s, self._restarts = count(), 0.0, 0
        self._starts_s: dict[str, float] = {}
        self._ends_s: dict[str, float] = {}

    def _speeds_and_floor(self, workload: str, is_resizable: bool) -> tuple[list[float], int]:
        curve = self._site.setup.curves[workload]
        floor = curve.floor if is_resizable else self._site.pinned_floor(workload)
        if not (smallest := floor.smallest(self._model)):
            raise MisoError(f"the workload {workload} fits no slice of the {self._model.name}.")
        return curve.at(self._shares).tolist(), self._model.profiles.index(smallest)

    def replay(self, jobs: Sequence[SiteJob], on_finish: Callable[[], object]) -> SiteFigures:
        arrivals, ends = deque(sorted(enumerate(jobs), key=lambda it: it[1].submit_s)), self._ends
        first_s = arrivals[0][1].submit_s
        while arrivals or ends:
            if ends and isinstance(run := ends[0][2], SliceRun) and run.version != ends[0][3]:
                heapq.heappop(ends)
                continue
            self._now_s = min(arrivals[0][1].submit_s if arrivals else math.inf, ends[0][0] if ends else math.inf)
            while ends and ends[0][0] <= self._now_s:
                _, _, what, version = heapq.heappop(ends)
                if not isinstance(what, SliceRun):
                    self._slurm.release(what, self._now_s)
                    on_finish()
                elif what.version == version:
                    self._ends_s[what.job.id] = self._now_s
                    self._changed[self._cards.leave(what)] = None
                    on_finish()
            while arrivals and arrivals[0][1].submit_s <= self._now_s:
                self._submit(*arrivals.popleft())
            self._settle()
        held_s = self._slurm.gpu_seconds(self._now_s) + self._site.dedicated * (self._now_s - first_s)
        return figures_of(jobs, self._starts_s, self._ends_s, self._restarts, held_s)

    def _submit(self, position: int, job: SiteJob) -> None:
        if self._site.uses_slices(job):
            is_resizable = self._site.is_resizable(job, position)
            self._queue.append(SliceRun(job, *self._curve_of(job.workload, is_resizable), is_resizable, job.duration_s))
        else:
            self._slurm.submit(Queued(job.submit_s, *self._site.shape(job.gpus), job.planned_s, job))

    def _settle(self) -> None:
        slurm, is_pool = self._slurm, self._site.sharing == "pool"
        while True:
            if is_pool and not slurm.waiting:
                self._borrow_while_quiet()
            self._start_waiting()
            if not self._queue:
                self._even_out()
            self._apply_changes()
            slurm.leases = self._leases() if is_pool and self._queue else []
            if not (self._run_slurm() or (is_pool and self._pack())):
                return

    def _leases(self) -> list[Queued]:
        """One for each GPU that the waiting jobs would fill at their floors, and no more than could start now."""
        leases: list[Queued] = []
        profiles, free_slots = self._model.profiles, 0
        for run in self._queue:
            if profiles[run.floor].slots > free_slots:
                if len(leases) == min(self._slurm.free_count, MAX_QUEUED):
                    break
                leases.append(Queued(run.job.submit_s, 1, 1, self._run_s(run), run))
                free_slots = self._model.whole.slots
            free_slots -= profiles[run.floor].slots
        return leases

    def _run_slurm(self) -> bool:
        """Returns whether a GPU was borrowed."""
        has_borrowed = False
        for queued, gpus in self._slurm.start_what_fits(self._now_s):
            if isinstance(job := queued.owner, SiteJob):
                self._starts_s[job.id], self._ends_s[job.id] = self._now_s, self._now_s + job.duration_s
                heapq.heappush(self._ends, (self._ends_s[job.id], next(self._sequence), gpus, 0))
            else:
                assert isinstance(job, SliceRun)
                self._queue.remove(job)
                self._start(job, self._hold(gpus[0]))
                has_borrowed = True
        return has_borrowed

    def _hold(self, gpu: int) -> SlicedCard:
        card = SlicedCard(gpu, is_dedicated=False)
        self._cards.add(card)
        self._changed[card] = None
        return card

    def _borrow_while_quiet(self) -> None:
        """With no whole-GPU job waiting, each MIG job gets a GPU of its own while there are any."""
        slurm, empty = self._slurm, len(self._cards.with_room[0])
        wanted = min(len(self._queue) - empty, slurm.free_count)
        for _ in range(wanted):
            self._hold(slurm.take_one(self._now_s))
        while not self._queue and slurm.free_count and (run := self._cards.crowded_run(2)):
            self._move(run, self._cards.emptiest(-1, lambda _: True) or self._hold(slurm.take_one(self._now_s)))

    def _start_waiting(self) -> None:
        passed: list[SliceRun] = []
        earmark = cache(self._earmark)
        while self._queue and len(passed) < _LOOKAHEAD:
            run = self._queue.popleft()
            card = self._cards.emptiest(run.floor, lambda it: self._may_use(run, it, earmark))  # noqa: B023
            if card:
                self._start(run, card)
            else:
                passed.append(run)
        self._queue.extendleft(reversed(passed))

    def _earmark(self) -> tuple[set[int], float]:
        return self._slurm.first_nodes_for(next(iter(self._slurm.waiting)))

    def _may_use(self, run: SliceRun, card: SlicedCard, earmark: Callable[[], tuple[set[int], float]]) -> bool:
        """A job behind the first waiting whole-GPU job stays off that job's nodes, unless it ends in time."""
        if card.is_dedicated or not self._slurm.waiting or run.job.submit_s <= next(iter(self._slurm.waiting)).rank:
            return True
        nodes, at_s = earmark()
        return card.number // self._per_node not in nodes or self._now_s + self._run_s(run) < at_s

    def _run_s(self, run: SliceRun) -> float:
        """For how long the job commits its GPU."""
        if run.is_resizable:
            return self._site.setup.rules.lease_s
        return run.job.planned_s * (SLOWDOWN_MARGIN / self._shares[run.floor] if self._shares[run.floor] < 1 else 1)

    def _start(self, run: SliceRun, card: SlicedCard) -> None:
        if not (run.is_resizable or card.runs) and self._site.setup.rules.pinned_may_grow:
            run.floor = self._size_alone(run)
        run.ends_by_s = self._now_s + (run.job.planned_s if run.is_resizable else self._run_s(run))
        self._starts_s[run.job.id] = self._now_s
        self._cards.join(run, card)
        self._changed[card] = None

    def _size_alone(self, run: SliceRun) -> int:
        """A pinned job on an empty GPU gets all of it while there is room to spare, and otherwise the larger half."""
        profiles, free = self._model.profiles, self._slurm.free_count * (self._site.sharing == "pool")
        spare = self._cards.spare_gpus + free - len(self._queue) * PINNED_SHARE_OF_GPU - 1
        is_contested = self._site.sharing == "pool" and self._slurm.waiting
        if not is_contested and spare >= RESERVED_SHARE * (len(self._cards.by_number) + free):
            return len(profiles) - 1
        return max(size for size, it in enumerate(profiles) if it.slots == profiles[run.floor].slots)

    def _move(self, run: SliceRun, card: SlicedCard) -> None:
        self._changed[self._cards.leave(run)] = self._changed[card] = None
        self._cards.join(run, card)
        self._record_progress(run)
        run.size = -1

    def _even_out(self) -> None:
        """A GPU that has lost a job takes one from a GPU that has two more, unless Slurm may want it back."""
        for card in list(self._changed):
            if card.is_dedicated or not self._slurm.waiting:
                run = self._cards.crowded_run(len(card.runs) + 2)
                if run and self._cards.holds(card, run.floor):
                    self._move(run, card)

    def _pack(self) -> bool:
        """Empties the GPUs on which the first waiting whole-GPU job can start now. Returns whether it did."""
        job = next(iter(self._slurm.waiting), None)
        if not job or self._cards.spare_gpus < 1 or (self._queue and self._queue[0].job.submit_s <= job.rank):
            return False
        if job.per_node * job.node_count > self._slurm.free_count + self._cards.spare_gpus:
            return False
        free = self._slurm.free_by_node()
        nodes = np.flatnonzero(free + self._is_movable.sum(axis=1) >= job.per_node)
        if len(nodes) < job.node_count:
            return False
        nodes = nodes[np.argsort(-free[nodes], kind="stable")[: job.node_count]]
        leaving = {
            self._cards.by_number[node * self._per_node + gpu]: None
            for node in nodes.tolist()
            for gpu in np.flatnonzero(self._is_movable[node])[: max(0, job.per_node - free[node])].tolist()
        }
        return bool(leaving) and self._empty(leaving)

    def _empty(self, leaving: dict[SlicedCard, None]) -> bool:
        tried: list[tuple[SliceRun, SlicedCard, SlicedCard]] = []
        runs = sorted((run for card in leaving for run in card.runs), key=lambda run: -run.floor)
        for run in runs:
            if not (target := self._cards.emptiest(run.floor, lambda it: it not in leaving)):
                break
            tried.append((run, self._cards.leave(run), target))
            self._cards.join(run, target)
        for run, source, _ in tried:
            self._cards.leave(run)
            self._cards.join(run, source)
        if len(tried) < len(runs):
            return False
        for run, _, target in tried:
            self._move(run, target)
        self._apply_changes()
        self._run_slurm()
        return True

    def _apply_changes(self) -> None:
        for card in self._changed:
            for run, size in zip(card.runs, self._cards.sizes(card), strict=True):
                if size != run.size:
                    self._resize(run, size)
            if card.is_dedicated:
                continue
            self._is_movable[divmod(card.number, self._per_node)] = bool(card.runs) and not card.pinned
            if card.runs:
                self._slurm.set_end(card.number, max(run.ends_by_s for run in card.runs))
            else:
                self._cards.remove(card)
                self._slurm.release([card.number], self._now_s)
        self._changed.clear()

    def _record_progress(self, run: SliceRun) -> None:
        if run.size >= 0 and self._now_s > run.since_s:
            run.left_s -= (self._now_s - run.since_s) * run.speeds[run.size]

    def _resize(self, run: SliceRun, size: int) -> None:
        self._record_progress(run)
        is_restart, setup = self._now_s > self._starts_s[run.job.id], self._site.setup
        self._restarts += is_restart
        run.size, run.version = size, run.version + 1
        run.since_s = self._now_s + (setup.restart_cost_s if is_restart else setup.first_start_s)
        end_s = run.since_s + max(run.left_s, 0.0) / run.speeds[size]
        heapq.heappush(self._ends, (end_s, next(self._sequence), run, run.version))
