"""Works out, in Slurm's order, when each waiting whole-GPU job can start and which GPUs it needs for that."""

import heapq
import math
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.pool import WholeGpuJob
from slurm_miso.policies.borrowing.holdings import LAST, Holdings, Rank
from slurm_miso.policies.queue import rank_and_age

_DEPTH = 64  # the waiting jobs that are given a start time; those behind them are assumed to want any GPU at once
_MORE_ROOM = 0.45  # the GPUs that must come free before packing that has failed is tried again


class Earmark(NamedTuple):
    """The first waiting job that needs a GPU. Work that ranks behind that job must be off the GPU by `at_s`."""

    job: WholeGpuJob
    rank: Rank
    at_s: float
    soonest_s: float  # when it could start if only pinned jobs and the jobs ahead of it were in its way


class _Card(Struct, gc=False):
    node: str
    gpu_id: GpuId | None  # None while a whole-GPU job holds it
    free_s: float | None  # None for a GPU with slices on it, where the answer depends on who asks


@lru_cache(maxsize=1 << 14)
def free_gpu_ids(node: str, count: int) -> tuple[GpuId, ...]:
    """Names for GPUs that are not borrowed yet. Slurm has not chosen the cards, so no card has these indexes."""
    return tuple((node, -1 - number) for number in range(count))


def is_free_gpu(gpu_id: GpuId) -> bool:
    return gpu_id[1] < 0


class Forecast:
    def __init__(self, holdings: Holdings, most_packed: int) -> None:
        self._holdings = holdings
        self.earmarks: dict[GpuId, Earmark] = {}
        self.emptied: dict[GpuId, WholeGpuJob] = {}  # the GPUs whose jobs move off now, so that this job can start
        self.packed_for: list[WholeGpuJob] = []
        self.room = 0.0  # the GPUs that the packed jobs' due shares leave over
        waiting = holdings.pool.waiting
        if not waiting:
            return
        self._cards = self._cards_by_node()
        # An answer, and the rank from which it no longer holds because another MIG job is then ahead.
        self._release_s: dict[GpuId, tuple[Rank, float]] = {}
        self._valid_to: dict[str, Rank] = {}  # for the readiness of nodes that have GPUs with slices
        self._stale = set(self._cards)
        self._readiness: dict[int, dict[str, tuple[float, int]]] = {job.gpus_per_node: {} for job in waiting[:_DEPTH]}
        self._suiting: dict[object, list[str]] = {}
        unmarked = sum(card.gpu_id is not None for cards in self._cards.values() for card in cards)
        unpackable: set[object] = set()  # nothing frees a GPU during a forecast, so what fails once fails again
        for job in waiting[:_DEPTH]:
            if len(self.earmarks) == unmarked:
                return
            nodes = self._nodes_for(job)
            if nodes and job.gpus_per_node > 0:
                # A job that needs more nodes than the pool has gets the rest elsewhere.
                shape, packed = (job.gpus_per_node, job.node_count, job.nodes), len(self.packed_for)
                may_pack = packed < most_packed and shape not in unpackable and bool(holdings.can_be_packed)
                if self._reserve(job, nodes, min(job.node_count, len(nodes)), may_pack) > holdings.now_s:
                    unpackable.add(shape)
        self._earmark_the_rest(waiting[_DEPTH:])

    def _cards_by_node(self) -> dict[str, list[_Card]]:
        holdings, now_s = self._holdings, self._holdings.now_s
        cards: dict[str, list[_Card]] = {}
        for lender in holdings.pool.lenders:
            node = lender.node
            cards[node] = [_Card(node, gpu_id, now_s) for gpu_id in free_gpu_ids(node, lender.free_gpus)]
            for until_s in lender.busy_until_s:
                cards[node].append(_Card(node, None, max(until_s, now_s + 1)))
        for gpu_id in holdings.leases:
            if gpu_id[0] in cards:
                cards[gpu_id[0]].append(_Card(gpu_id[0], gpu_id, None if holdings.residents[gpu_id] else now_s))
        return cards

    def _free_s(self, card: _Card, rank: Rank) -> float:
        """A lease lasts its term, and longer for pinned jobs and for jobs that rank ahead of the one that asks."""
        if card.free_s is not None:
            return card.free_s
        holdings, gpu_id = self._holdings, card.gpu_id
        assert gpu_id
        valid_to, free_s = self._release_s.get(gpu_id, (rank, math.nan))
        if rank >= valid_to:
            free_s, valid_to = max(holdings.leases[gpu_id].until_s, holdings.now_s), LAST
            for job in holdings.residents[gpu_id]:
                if holdings.is_pinned(job) or rank_and_age(job) <= rank:
                    free_s = max(free_s, math.inf if job.ends_by_s is None else job.ends_by_s)
                else:
                    valid_to = min(valid_to, rank_and_age(job))
            self._release_s[gpu_id] = valid_to, free_s
        return free_s

    def _soonest_s(self, card: _Card, rank: Rank) -> float:
        """Unlike `_free_s`, this leaves out the lease's term, which later jobs could otherwise fill to its end."""
        if card.free_s is not None or not card.gpu_id:
            return self._free_s(card, rank)
        holdings = self._holdings
        staying = (
            job for job in holdings.residents[card.gpu_id] if holdings.is_pinned(job) or rank_and_age(job) <= rank
        )
        return max((math.inf if job.ends_by_s is None else job.ends_by_s for job in staying), default=holdings.now_s)

    def _nodes_for(self, job: WholeGpuJob) -> list[str]:
        request = job.gpus_per_node, job.nodes
        if request not in self._suiting:
            self._suiting[request] = [
                node
                for node, cards in self._cards.items()
                if len(cards) >= job.gpus_per_node and (job.nodes is None or node in job.nodes)
            ]
        return self._suiting[request]

    def _readiness_for(self, size: int, rank: Rank) -> dict[str, tuple[float, int]]:
        """When each node has so many GPUs for a job of this rank, and how many it has now.

        Of nodes that are ready together, Slurm takes the one that leaves the fewest GPUs over.
        """
        self._stale.update([node for node, valid_to in self._valid_to.items() if rank >= valid_to])
        for node in self._stale:
            cards = self._cards[node]
            times_s = sorted([self._free_s(card, rank) if card.free_s is None else card.free_s for card in cards])
            free_now = times_s.count(self._holdings.now_s)
            for gpus, by_node in self._readiness.items():
                if 0 < gpus <= len(cards):
                    by_node[node] = times_s[gpus - 1], free_now
            ranks = [self._release_s[card.gpu_id][0] for card in cards if card.gpu_id and card.free_s is None]
            if ranks and min(ranks) < LAST:
                self._valid_to[node] = min(ranks)
            else:
                self._valid_to.pop(node, None)
        self._stale.clear()
        return self._readiness[size]

    def _reserve(self, job: WholeGpuJob, nodes: list[str], count: int, may_pack: bool) -> float:
        """Returns when the job starts."""
        now_s, rank, size = self._holdings.now_s, rank_and_age(job), job.gpus_per_node
        readiness = self._readiness_for(size, rank)
        chosen = heapq.nsmallest(count, nodes, key=readiness.__getitem__)
        at_s = readiness[chosen[-1]][0]
        if at_s > now_s and may_pack and (cards := self._pack_for(job, nodes, count)):
            at_s = now_s
        else:
            cards = [
                card
                for node in chosen
                for card in sorted(self._cards[node], key=lambda it: self._free_s(it, rank))[:size]
            ]
        earmark = Earmark(job, rank, at_s, min(at_s, max(self._soonest_s(card, rank) for card in cards)))
        for card in cards:
            card.free_s = at_s + max(1.0, math.inf if job.limit_s is None else job.limit_s)
            if card.gpu_id:
                self.earmarks.setdefault(card.gpu_id, earmark)
            self._stale.add(card.node)
        return at_s

    def _pack_for(self, job: WholeGpuJob, nodes: list[str], count: int) -> list[_Card]:
        """The GPUs on which the job could start now with the fewest moves, if their jobs have room elsewhere."""
        holdings, options = self._holdings, []
        if self._room_without(set()) < -1e-6:
            return []
        for node in nodes:
            ready = [
                (len(holdings.residents.get(card.gpu_id, ())), card)
                for card in self._cards[node]
                if card.gpu_id
                and (card.free_s == holdings.now_s or (card.free_s is None and card.gpu_id in holdings.can_be_packed))
            ]
            if len(ready) >= job.gpus_per_node:
                options.append(sorted(ready, key=lambda it: it[0])[: job.gpus_per_node])
        if len(options) < count:
            return []
        options.sort(key=lambda ready: sum(moves for moves, _ in ready))
        cards = [card for ready in options[:count] for _, card in ready]
        taken = {card.gpu_id for card in cards if card.gpu_id}
        room = self._room_without(taken)
        if room < (holdings.failed_packing[1] + _MORE_ROOM if holdings.failed_packing else -1e-6):
            return []
        self.emptied |= {gpu_id: job for gpu_id in sorted(taken) if holdings.residents.get(gpu_id)}
        self.packed_for.append(job)
        self.room = room
        return cards

    def _room_without(self, taken: set[GpuId]) -> float:
        """The GPUs left over if every MIG job, running or waiting, had its due share."""
        holdings = self._holdings
        gone = taken | {gpu_id for gpu_id, earmark in self.earmarks.items() if earmark.at_s <= holdings.now_s}
        room = len(holdings.gpus.keys() - gone) - holdings.due_load
        for job in holdings.queue:
            if room < -1e-6:
                break
            if holdings.nodes_that_help(job) != frozenset():
                room -= holdings.due_share(job)
        return room

    def _earmark_the_rest(self, jobs: tuple[WholeGpuJob, ...]) -> None:
        first_for: dict[frozenset[str] | None, WholeGpuJob] = {}
        for job in jobs:
            first_for.setdefault(job.nodes, job)
        left = dict(self._cards)
        for nodes, job in first_for.items():
            rank = rank_and_age(job)
            for node in [node for node in left if nodes is None or node in nodes]:
                for card in left.pop(node):
                    if card.gpu_id and card.gpu_id not in self.earmarks:
                        self.earmarks[card.gpu_id] = Earmark(
                            job, rank, self._free_s(card, rank), self._soonest_s(card, rank)
                        )
