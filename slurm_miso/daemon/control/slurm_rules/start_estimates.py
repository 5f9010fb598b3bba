"""Estimates when waiting jobs start, as Slurm does: in the queue's order, and as if every job used its whole limit.

Resizing and jobs that end early can only bring a start forward, and later jobs of higher priority can put it off.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping

from slurm_miso.config import Config
from slurm_miso.model.daemon_status import LeaseStatus
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.snapshot import Floor, Job, Snapshot
from slurm_miso.policies.order.ranking import rank
from slurm_miso.policies.registry import sizes_taken
from slurm_miso.policies.time_limits import longest_run_s

_DEPTH = 300


class _Card:
    def __init__(self, node: str | None, model: GpuModel, free_s: float) -> None:
        self.node, self.model, self.free_s = node, model, [free_s] * model.whole.slots

    def earliest(self, profile: Profile) -> tuple[float, int]:
        return min((max(self.free_s[start : start + profile.slots]), start) for start in profile.starts)

    def hold(self, start: int, slots: int, until_s: float) -> None:
        self.free_s[start : start + slots] = [max(it, until_s) for it in self.free_s[start : start + slots]]


def estimate(config: Config, snapshot: Snapshot, leases: Iterable[LeaseStatus]) -> dict[str, float]:
    """By job id. A job is left out if it is far back in the queue, or behind jobs that have no time limit.

    So is one that has a free place and still waits, since something that is not modelled here holds it back.
    """
    found = _serve_queue(config, snapshot, list(_cards(snapshot, leases)))
    return {job_id: 60 * math.ceil(at_s / 60) for job_id, at_s in found.items() if snapshot.now_s < at_s < math.inf}


def for_new_jobs(config: Config, snapshot: Snapshot, floors: Mapping[str, Floor]) -> dict[str, float]:
    """When a job with each floor would start if it joined the end of the queue. The pool's GPUs count once free."""
    cards = list(_cards(snapshot, ()))
    for lender in snapshot.pool.lenders if snapshot.pool else ():
        free_s = *[snapshot.now_s] * lender.free_gpus, *lender.busy_until_s
        cards += (_Card(lender.node, lender.model, at_s) for at_s in free_s)
    _serve_queue(config, snapshot, cards)
    probes = {name: Job(name, snapshot.now_s, floor) for name, floor in floors.items()}
    starts_s = {name: [option[0] for option in _options(config, job, cards)] for name, job in probes.items()}
    return {name: min(times_s, default=math.inf) for name, times_s in starts_s.items()}


def _serve_queue(config: Config, snapshot: Snapshot, cards: list[_Card]) -> dict[str, float]:
    heaps: dict[tuple[Floor, frozenset[str] | None], list[tuple[float, int, Profile]]] = {}
    found = {}
    waiting = (job for job in snapshot.jobs if not job.place)
    for job in heapq.nsmallest(_DEPTH, waiting, key=lambda job: (*rank(job), job.submitted_s)):
        if (job.floor, job.nodes) not in heaps:
            heaps[job.floor, job.nodes] = sorted(_options(config, job, cards))
        heap = heaps[job.floor, job.nodes]
        while heap:
            noted_s, number, profile = heap[0]
            at_s, start = cards[number].earliest(profile)
            if at_s == noted_s:
                cards[number].hold(start, profile.slots, at_s + longest_run_s(job, cards[number].model, profile))
                found[job.id] = at_s
                break
            heapq.heapreplace(heap, (at_s, number, profile))
    return found


def _options(config: Config, job: Job, cards: list[_Card]) -> Iterator[tuple[float, int, Profile]]:
    models = {card.model for card in cards}
    smallest = {model: job.floor.smallest_of(model, sizes_taken(config, model)) for model in models}
    for number, card in enumerate(cards):
        if (profile := smallest[card.model]) and (job.nodes is None or card.node is None or card.node in job.nodes):
            yield card.earliest(profile)[0], number, profile


def _cards(snapshot: Snapshot, leases: Iterable[LeaseStatus]) -> Iterator[_Card]:
    """The GPUs that we have, and one for each waiting lease whose start Slurm has planned."""
    busy = {job.place.gpu_id for job in snapshot.jobs if job.place}
    cards = {it.id: _Card(it.node, it.model, snapshot.now_s) for it in snapshot.gpus if it.open or it.id in busy}
    for job in snapshot.jobs:
        if job.place and (card := cards.get(job.place.gpu_id)):
            card.hold(job.place.start, job.place.slice_profile(card.model).slots, job.ends_by_s or math.inf)
    yield from cards.values()
    if snapshot.pool and snapshot.pool.lenders:
        for lease in leases:
            if lease.state in ("waiting", "starting") and lease.start_s:
                yield _Card(None, snapshot.pool.lenders[0].model, max(lease.start_s, snapshot.now_s + 1))
