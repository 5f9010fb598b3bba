"""Estimates when waiting jobs start, as Slurm does: in the queue's order, and as if every job used its whole limit.

Resizing and jobs that end early can only bring a start forward, and later jobs of higher priority can put it off.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from slurm_miso.config import Config
from slurm_miso.model.daemon_status import LeaseStatus
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.snapshot import Floor, Job, Snapshot
from slurm_miso.policies.queue import OfferedSizes, SlotTimeline, rank_and_age, run_limit_s, whole_minutes_s
from slurm_miso.policies.registry import sizes_taken

_DEPTH = 300


class _Card(NamedTuple):
    node: str | None  # None if Slurm has yet to choose it
    model: GpuModel
    timeline: SlotTimeline

    @classmethod
    def free_from(cls, free_s: float, node: str | None, model: GpuModel) -> "_Card":
        return cls(node, model, SlotTimeline(model, free_s))

    def earliest(self, profile: Profile) -> tuple[float, int]:
        return self.timeline.earliest(profile) or (math.inf, 0)


def estimate(config: Config, snapshot: Snapshot, leases: Iterable[LeaseStatus]) -> dict[str, float]:
    """By job id. A job is left out if it is far back in the queue, or behind jobs that have no time limit.

    So is one that has a free place and still waits, since something that is not modelled here holds it back.
    """
    cards = list(_cards(snapshot, leases))
    found = _serve_queue(snapshot, cards, _offered(config, cards))
    return {job_id: whole_minutes_s(at_s) for job_id, at_s in found.items() if snapshot.now_s < at_s < math.inf}


def for_new_jobs(config: Config, snapshot: Snapshot, floors: Mapping[str, Floor]) -> dict[str, float]:
    """When a job with each floor would start if it joined the end of the queue. The pool's GPUs count once free."""
    cards = list(_cards(snapshot, ()))
    if snapshot.pool:
        for lender in snapshot.pool.lenders:
            free_s = (snapshot.now_s,) * lender.free_gpus + lender.busy_until_s
            cards += (_Card.free_from(at_s, lender.node, lender.model) for at_s in free_s)
    offered = _offered(config, cards)
    _serve_queue(snapshot, cards, offered)
    probes = {name: Job(name, snapshot.now_s, floor) for name, floor in floors.items()}
    starts_s = {name: [option[0] for option in _options(job, cards, offered)] for name, job in probes.items()}
    return {name: min(times_s, default=math.inf) for name, times_s in starts_s.items()}


def _offered(config: Config, cards: list[_Card]) -> OfferedSizes:
    return OfferedSizes((card.model for card in cards), partial(sizes_taken, config))


def _serve_queue(snapshot: Snapshot, cards: list[_Card], offered: OfferedSizes) -> dict[str, float]:
    heaps: dict[tuple[Floor, frozenset[str] | None], list[tuple[float, int, Profile]]] = {}
    found = {}
    waiting = (job for job in snapshot.jobs if not job.place)
    for job in heapq.nsmallest(_DEPTH, waiting, key=rank_and_age):
        if (job.floor, job.nodes) not in heaps:
            heaps[job.floor, job.nodes] = sorted(_options(job, cards, offered))
        heap = heaps[job.floor, job.nodes]
        while heap:
            noted_s, number, profile = heap[0]
            card = cards[number]
            at_s, start = card.earliest(profile)
            if at_s == noted_s:
                card.timeline.hold(profile, start, at_s + run_limit_s(job, card.model.share(profile)))
                found[job.id] = at_s
                break
            heapq.heapreplace(heap, (at_s, number, profile))
    return found


def _options(job: Job, cards: list[_Card], offered: OfferedSizes) -> Iterator[tuple[float, int, Profile]]:
    smallest = offered.smallest(job.floor)
    for number, card in enumerate(cards):
        profile = smallest.get(card.model)
        if profile and (job.nodes is None or card.node is None or card.node in job.nodes):
            yield card.earliest(profile)[0], number, profile


def _cards(snapshot: Snapshot, leases: Iterable[LeaseStatus]) -> Iterator[_Card]:
    """The GPUs that we have, and one for each waiting lease whose start Slurm has planned."""
    busy = {job.place.gpu_id for job in snapshot.jobs if job.place}
    cards = {
        it.id: _Card.free_from(snapshot.now_s, it.node, it.model) for it in snapshot.gpus if it.open or it.id in busy
    }
    for job in snapshot.jobs:
        if job.place and (card := cards.get(job.place.gpu_id)):
            card.timeline.hold(job.place.slice_profile(card.model), job.place.start, job.ends_by_s or math.inf)
    yield from cards.values()
    if snapshot.pool and snapshot.pool.lenders:
        for lease in leases:
            if lease.state in ("waiting", "starting") and lease.start_s:
                yield _Card.free_from(max(lease.start_s, snapshot.now_s + 1), None, snapshot.pool.lenders[0].model)
