"""Keeps in Slurm's queue exactly the leases that the plan asks for, each where its MIG job stands."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import zip_longest

from slurm_miso.daemon.control.leases import pool_input, preemption_rules, setbacks
from slurm_miso.daemon.control.leases.lenders import Stock
from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.results import Reasons, Remark, Results, amend_lease, amend_ledger
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import CancelLease, EditLease, SubmitLease
from slurm_miso.model.cluster import SlurmJob, job_number
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.ledger import LeaseEntry
from slurm_miso.model.pool import LeaseRequest
from slurm_miso.model.pool_listing import Lease, LeaseScope, LeaseStage

EDITS = "edits of leases"  # the key of `TickInput.lease_refusals` for calls other than a submission
_SUBMISSIONS_PER_TICK = 8
_LEAST_QUEUED, _MOST_FOR_BACKFILL = 4, 3
_START_S = 10
# A `gpu:1` job could use the GPU without us, so if the daemon dies, its lease must not keep it waiting for long.
_ROUTED_IDLE_S, _ROUTED_IDLE_TICKS = 10, 5
_LOWEST_PRIORITY, _HIGHEST_PRIORITY = 1, 2**32 - 3
_Age = tuple[int, int]


@dataclass(frozen=True)
class _Wanted:
    request: LeaseRequest
    scope: LeaseScope
    priority: int
    limit_s: float
    least_s: float


def record_refusals(tick: Tick) -> Results:
    for key, message in tick.input.lease_refusals.items():
        if not tick.pool.setback(key):
            what = "an edit of a lease" if key == EDITS else "a lease"
            yield from setbacks.record(tick, key, f"Slurm refused {what} ({message})", setbacks.REFUSED_FIX)


def follow(tick: Tick, requests: Sequence[LeaseRequest], stocks: Mapping[str, Stock]) -> Results:
    scope_of = cache(partial(_scope, tick, stocks))
    oldest = _oldest_by_priority(tick) if requests else {}
    wanted: defaultdict[str, list[_Wanted]] = defaultdict(list)
    scopes = {}
    for request in requests:
        job = tick.jobs[request.job_id]
        own = preemption_rules.class_for(tick, job)
        scope, nodes = scope_of(own.partitions, request.nodes, own.qos, job.reservation)
        if nodes:
            scopes[scope.digest] = nodes
            wanted[scope.digest].append(_wanted(tick, request, scope, nodes, oldest))
        elif job.waiting:
            yield Remark(job.id, _why_no_node_lends(request, stocks))
    yield amend_ledger(lease_scopes=scopes)
    fewest = {digest: _first_few(it, _most_to_start(tick, stocks, scopes[digest])) for digest, it in wanted.items()}
    yield from _bring_queue_to(tick, fewest)


def _most_to_start(tick: Tick, stocks: Mapping[str, Stock], nodes: tuple[str, ...]) -> int:
    """How many leases Slurm could start on the nodes before the next tick: on free GPUs, or as one large job ends."""
    names = set(nodes)
    running = (job for job in tick.pool.gpu_jobs if job.is_running)
    freed = max((job.gpus_per_node * len(names.intersection(job.nodes)) for job in running), default=0)
    free = sum(stocks[name].free for name in nodes)
    return min(free + max(freed, _LEAST_QUEUED), sum(tick.input.cluster.nodes[name].gpus for name in nodes))


def _first_few(wanted: Sequence[_Wanted], count: int) -> list[_Wanted]:
    """The best, and a few more that backfill could start although it can start none of those before them."""
    best_first = sorted(wanted, key=lambda it: -it.priority)
    kept = best_first[:count]
    for later in best_first[count:]:
        if len(kept) < count + _MOST_FOR_BACKFILL and all(later.least_s < it.least_s for it in kept):
            kept.append(later)
    return kept


def _bring_queue_to(tick: Tick, wanted: Mapping[str, list[_Wanted]]) -> Results:
    """`wanted` is by the digest of the scope, and has the best first."""
    standing = defaultdict(list)
    # A lease that is starting still answers a request: the policy has not seen its GPU yet.
    for lease in sorted(tick.pool.leases.values(), key=lambda it: it.stage is LeaseStage.WAITING):
        if lease.stage is LeaseStage.WAITING or tick.pool.is_starting(lease):
            standing[lease.scope].append(lease)
    missing, cancelled = [], 0
    for digest in dict.fromkeys([*wanted, *standing]):
        for one, held in zip_longest(wanted.get(digest, []), standing[digest]):
            if one and held:
                yield from _keep(tick, held, one)
            elif one:
                missing.append(one)
            elif held and held.stage is LeaseStage.WAITING:
                cancelled += 1
                yield CancelLease(held.id, "no job needs it now", only_if_waiting=True)
    room = _SUBMISSIONS_PER_TICK
    if tick.config.max_leases:
        room = min(room, tick.config.max_leases - _counted(tick) + cancelled)
    yield from _submit(tick, missing, room)


def _counted(tick: Tick) -> int:
    """A lease whose GPU is of no use does not count, or it would keep out the lease that replaces it."""
    useless = sum(not tick.is_in_service(gpu_id) for gpu_id in tick.pool.leased_gpus.values())
    return len(tick.pool.leases) - useless


def _oldest_by_priority(tick: Tick) -> dict[int, _Age]:
    """Among the waiting whole-GPU jobs, but for those that routing has offered a slice."""
    oldest: dict[int, _Age] = {}
    for job in tick.pool.gpu_jobs:
        if not job.is_running and job.id not in tick.jobs:
            age = _age(job.id, job.submitted_s)
            oldest[job.priority] = min(age, oldest.get(job.priority, age))
    return oldest


def _scope(
    tick: Tick,
    stocks: Mapping[str, Stock],
    partitions: tuple[str, ...],
    nodes: frozenset[str] | None,
    qos: str,
    reservation: str,
) -> tuple[LeaseScope, tuple[str, ...]]:
    """The scope of a lease, and the nodes on which that lease may start."""
    cluster = tick.input.cluster
    members = sorted(it.name for it in cluster.nodes.values() if not it.partitions.isdisjoint(partitions))
    helps = {name for name, stock in stocks.items() if not stock.why_closed and (nodes is None or name in nodes)}
    excluded = tuple(name for name in members if name not in helps and cluster.nodes[name].gpus)
    return LeaseScope(partitions, excluded, qos, reservation), tuple(name for name in members if name in helps)


def _why_no_node_lends(request: LeaseRequest, stocks: Mapping[str, Stock]) -> str:
    closed = (it.why_closed for name, it in stocks.items() if request.nodes is None or name in request.nodes)
    return next(filter(None, closed), "no node that suits the job may lend a GPU")


def _wanted(
    tick: Tick, request: LeaseRequest, scope: LeaseScope, nodes: tuple[str, ...], oldest: Mapping[int, _Age]
) -> _Wanted:
    job = tick.jobs[request.job_id]
    # Slurm breaks a tie by age, and the lease is younger than its job. Only the job's own array is as old.
    wins_ties = job.priority not in oldest or _age(job.id, job.ticket.since) <= oldest[job.priority]
    priority = job.priority + 1 if wins_ties else job.priority
    max_times_s = filter(None, map(tick.input.cluster.max_time_s.get, scope.partitions))
    limit_s = min(request.limit_s, _open_for_s(tick, job, nodes), *max_times_s)
    return _Wanted(
        request=request,
        scope=scope,
        priority=_LOWEST_PRIORITY if request.is_spare else min(priority, _HIGHEST_PRIORITY),
        limit_s=limit_s,
        least_s=min(limit_s, _least_s(tick, job)),
    )


def _open_for_s(tick: Tick, job: SlurmJob, nodes: tuple[str, ...]) -> float:
    """Slurm does not start a lease that would run into a reservation."""
    closes_s = max(window.closes_s for window in tick.calendar.windows(job, frozenset(nodes)))
    return math.inf if math.isinf(closes_s) else max(60, (closes_s - tick.now_s - _START_S) // 60 * 60)


def _age(job_id: str, submitted_s: int) -> _Age:
    return submitted_s, job_number(job_id)[0]


def _least_s(tick: Tick, job: SlurmJob) -> float:
    """The shortest lease that is of use to the job. Backfill may shorten a lease to this, to start it sooner."""
    left_s = requirements.time_left_s(tick, job)
    return math.inf if left_s is None else left_s + pool_input.notice_s(tick)


def _keep(tick: Tick, lease: Lease, wanted: _Wanted) -> Results:
    """Edits are compared with what was last asked for, since a site's submit plugin may change what it is given."""
    job, minutes, least_minutes = tick.jobs[wanted.request.job_id], _minutes(wanted.limit_s), _minutes(wanted.least_s)
    yield amend_lease(
        lease.id,
        reason=wanted.request.reason,
        job_id=job.id,
        priority=wanted.priority,
        minutes=minutes,
        least_minutes=least_minutes,
    )
    if lease.stage is not LeaseStage.WAITING:
        return
    if not lease.priority:  # an administrator holds it
        return
    if lease.is_blocked and job.waiting:
        yield Remark(job.id, f"Slurm keeps its lease, job {lease.id}, pending ({lease.reason})")
    before = tick.ledger.leases.get(lease.id) or LeaseEntry(
        priority=lease.priority, minutes=_minutes(lease.limit_s or math.inf), least_minutes=least_minutes
    )
    priority = wanted.priority if before.priority != wanted.priority or lease.is_deferred else None
    if (before.minutes, before.least_minutes) != (minutes, least_minutes):
        yield EditLease(lease.id, f"to serve job {job.id}", priority, wanted.limit_s, wanted.least_s)
    elif priority:
        yield EditLease(lease.id, f"to stand where job {job.id} stands", priority)


def _minutes(seconds: float) -> int:
    """0 is unlimited, as in Slurm."""
    return 0 if math.isinf(seconds) else math.ceil(seconds / 60)


def _submit(tick: Tick, missing: Sequence[_Wanted], room: int) -> Results:
    for wanted in sorted(missing, key=lambda it: -it.priority):
        setback, job = tick.pool.setback(wanted.scope.digest), tick.jobs[wanted.request.job_id]
        if setback and job.waiting:
            yield Reasons({job.id: f"no GPU can be borrowed: {setback.text}; tell an administrator"})
        elif not setback and room > 0:
            room -= 1
            idle_s = max(_ROUTED_IDLE_S, _ROUTED_IDLE_TICKS * tick.config.tick_s) if job.ticket.own else None
            yield SubmitLease(
                wanted.scope, wanted.request.reason, wanted.priority, wanted.limit_s, wanted.least_s, idle_s
            )


def problems(tick: Tick) -> Iterator[Problem]:
    blocked = {it.reason: it.id for it in tick.pool.leases.values() if it.is_blocked}
    for reason, lease_id in blocked.items():
        yield Problem(f"Slurm keeps the lease {lease_id} pending ({reason})", setbacks.REFUSED_FIX)
