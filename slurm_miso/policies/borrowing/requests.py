"""The leases that should be waiting in Slurm's queue."""

from msgspec.structs import replace

from slurm_miso.model.pool import LeaseRequest
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.borrowing.holdings import Holdings
from slurm_miso.policies.borrowing.offer import Answer
from slurm_miso.policies.queue import rank_and_age

MAX_QUEUED = 32  # leases that wait for a GPU to become free; each that starts makes room for the next
_FULL = 0.1  # of a GPU: less than any slice


def wanted(answer: Answer) -> tuple[LeaseRequest, ...]:
    holdings, at_once = answer.holdings, []
    for jobs in answer.on_free_gpus.values():
        best = min(jobs, key=lambda job: (bool(job.place), rank_and_age(job)))
        at_once.append(_spare(holdings, best) if best.place else _needed(answer, best))
    requests = [*at_once, *_queued(answer), *_queued_spares(answer)]
    requests = [it for it in requests if it.nodes != frozenset()]
    if holdings.pool.max_leases is None:
        return tuple(requests)
    requests.sort(key=lambda it: it.is_spare)
    return tuple(requests[: max(0, holdings.pool.max_leases - len(holdings.leases))])


def _needed(answer: Answer, job: Job) -> LeaseRequest:
    reason = f"MIG job {job.id} is waiting for a slice"
    return LeaseRequest(job.id, answer.holdings.lease_limit_s(job), reason, answer.offer.nodes_to_ask_for(job))


def _spare(holdings: Holdings, job: Job) -> LeaseRequest:
    reason = f"MIG job {job.id} could run faster on a GPU that no other job wants"
    return LeaseRequest(job.id, holdings.term_s, reason, holdings.nodes_that_help(job), is_spare=True)


def _queued(answer: Answer) -> list[LeaseRequest]:
    """One lease for each GPU that the waiting jobs would fill at their due shares."""
    holdings = answer.holdings
    requests: list[LeaseRequest] = []
    room: dict[frozenset[str] | None, list[float]] = {}
    declined: dict[object, bool] = {}
    for job in answer.unserved:
        nodes, share = answer.offer.nodes_to_ask_for(job), holdings.due_share(job)
        if nodes is not None and not nodes:
            continue
        if answer.unused and (shown := answer.shown.get(job.id)):
            kind = nodes, shown.barred_gpus
            if kind not in declined:
                usable = (gpu for gpu in answer.unused if gpu.id not in shown.barred_gpus)
                declined[kind] = any(nodes is None or gpu.node in nodes for gpu in usable)
            if declined[kind]:  # the policy holds it back beside an empty GPU, so another would not help
                continue
        left = room.setdefault(nodes, [])
        lease = next((number for number, free in enumerate(left) if free > share - 1e-6), None)
        if lease is not None:
            left[lease] -= share
            if left[lease] < _FULL:
                del left[lease]
        elif len(requests) == MAX_QUEUED:
            break
        else:
            left.append(1 - share)
            requests.append(_needed(answer, replace(job, place=None)))
    return requests


def _queued_spares(answer: Answer) -> list[LeaseRequest]:
    """Where Slurm is slow to lend a free GPU, the policy is not shown it, so one lease waits on the chance."""
    holdings = answer.holdings
    if holdings.pool.waiting or not any(it.free_gpus and not it.lends_at_once for it in holdings.pool.lenders):
        return []
    if answer.unused or answer.on_free_gpus or answer.unserved:
        return []
    sharing = (job for jobs in answer.residents.values() if len(jobs) > 1 for job in jobs)
    best = min((job for job in sharing if not holdings.is_pinned(job)), key=rank_and_age, default=None)
    return [_spare(holdings, best)] if best else []
