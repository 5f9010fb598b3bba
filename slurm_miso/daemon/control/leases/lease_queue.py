"""Keeps in Slurm's queue exactly the leases that the plan asks for, each where its MIG job stands."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest

from msgspec.structs import replace

from slurm_miso.daemon.control.leases import lease_setbacks, pool_input
from slurm_miso.daemon.control.leases.lenders import Stock
from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import CancelLease, EditLease, SubmitLease
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.ledger import LeaseEntry
from slurm_miso.model.pool import LeaseRequest
from slurm_miso.model.pool_listing import Lease, LeaseScope, LeaseStage

EDITS = "edits of leases"  # the key of `TickInput.lease_refusals` for calls other than a submission
_SUBMISSIONS_PER_TICK = 8
_START_S = 10
_LOWEST_PRIORITY, _HIGHEST_PRIORITY = 1, 2**32 - 3


@dataclass(frozen=True)
class _Wanted:
    request: LeaseRequest
    scope: LeaseScope
    priority: int
    limit_s: float
    least_s: float


def record_refusals(tick: Tick) -> None:
    for key, message in tick.input.lease_refusals.items():
        if not tick.pool.setback(key):
            what = "an edit of a lease" if key == EDITS else "a lease"
            lease_setbacks.record(tick, key, f"Slurm refused {what} ({message})", lease_setbacks.REFUSED_FIX)


def follow(tick: Tick, requests: Sequence[LeaseRequest], stocks: Mapping[str, Stock]) -> None:
    wanted, standing = defaultdict(list), defaultdict(list)
    for it in _wanted(tick, requests, stocks):
        wanted[it.scope.digest].append(it)
    # A lease that is starting still answers a request: the policy has not seen its GPU yet.
    for lease in sorted(tick.pool.leases.values(), key=lambda it: it.stage is LeaseStage.WAITING):
        if lease.stage is LeaseStage.WAITING or tick.pool.is_starting(lease):
            standing[lease.scope].append(lease)
    actions, missing = [], []
    for digest in {**wanted, **standing}:
        best_first = sorted(wanted[digest], key=lambda it: -it.priority)
        for one, held in zip_longest(best_first, standing[digest]):
            if one and held:
                actions += _keep(tick, held, one)
            elif one:
                missing.append(one)
            elif held and held.stage is LeaseStage.WAITING:
                actions.append(CancelLease(held.id, "no job needs it now", only_if_waiting=True))
    leaving = sum(isinstance(it, CancelLease) for it in actions)
    room = tick.config.max_leases - _counted(tick) + leaving if tick.config.max_leases else len(missing)
    submissions = [it for one in sorted(missing, key=lambda it: -it.priority) for it in _submit(tick, one)]
    tick.actions += [*actions, *submissions[: min(max(0, room), _SUBMISSIONS_PER_TICK)]]


def _counted(tick: Tick) -> int:
    """A lease whose GPU is of no use does not count, or it would keep out the lease that replaces it."""
    useless = sum(not tick.is_in_service(gpu_id) for gpu_id in tick.pool.leased_gpus.values())
    return len(tick.pool.leases) - useless


def _wanted(tick: Tick, requests: Sequence[LeaseRequest], stocks: Mapping[str, Stock]) -> Iterator[_Wanted]:
    cluster = tick.input.cluster
    oldest: dict[int, tuple[int, int]] = {}
    for other in (it for it in tick.pool.gpu_jobs if not it.is_running) if requests else ():
        age = _age(other.id, other.submitted_s)
        oldest[other.priority] = min(age, oldest.get(other.priority, age))

    @cache
    def scope_of(
        own: tuple[str, ...], nodes: frozenset[str] | None, qos: str, reservation: str
    ) -> tuple[LeaseScope, tuple[str, ...]]:
        allowed = tick.config.lease_partitions
        partitions = tuple(name for name in own if not allowed or name in allowed) or allowed
        members = sorted(it.name for it in cluster.nodes.values() if not it.partitions.isdisjoint(partitions))
        helps = {name for name, stock in stocks.items() if not stock.why_closed and (nodes is None or name in nodes)}
        excluded = tuple(name for name in members if name not in helps and cluster.nodes[name].gpus)
        return LeaseScope(partitions, excluded, qos, reservation), tuple(name for name in members if name in helps)

    tick.pool.scopes = {}
    for request in requests:
        job = tick.jobs[request.job_id]
        qos = job.qos if cluster.precedence.preempts_by == "qos" else ""
        scope, nodes = scope_of(job.partitions, request.nodes, qos, job.reservation)
        if not nodes:
            closed = (it.why_closed for name, it in stocks.items() if request.nodes is None or name in request.nodes)
            _add_to_reason(tick, job, next(filter(None, closed), "no node that suits the job may lend a GPU"))
            continue
        tick.pool.scopes[scope.digest] = nodes
        # Slurm breaks a tie by age, and the lease is younger than its job.
        wins_ties = job.priority not in oldest or _age(job.id, job.ticket.since) < oldest[job.priority]
        priority = _LOWEST_PRIORITY if request.is_spare else min(job.priority + wins_ties, _HIGHEST_PRIORITY)
        limit_s = min([request.limit_s, *filter(None, map(cluster.max_time_s.get, scope.partitions))])
        limit_s = min(limit_s, _open_for_s(tick, job, nodes))
        yield _Wanted(request, scope, priority, limit_s, min(limit_s, _least_s(tick, job)))


def _open_for_s(tick: Tick, job: SlurmJob, nodes: tuple[str, ...]) -> float:
    """Slurm does not start a lease that would run into a reservation."""
    closes_s = max(window.closes_s for window in tick.calendar.windows(job, frozenset(nodes)))
    return math.inf if math.isinf(closes_s) else max(60, (closes_s - tick.now_s - _START_S) // 60 * 60)


def _age(job_id: str, submitted_s: int) -> tuple[int, int]:
    return submitted_s, int(re.split(r"\D", job_id)[0])


def _least_s(tick: Tick, job: SlurmJob) -> float:
    """The shortest lease that is of use to the job. Backfill may shorten a lease to this, to start it sooner."""
    left_s = requirements.time_left_s(tick, job)
    return math.inf if left_s is None else left_s + pool_input.notice_s(tick)


def _keep(tick: Tick, lease: Lease, wanted: _Wanted) -> list[EditLease | CancelLease]:
    """Edits are compared with what was last asked for, since a site's submit plugin may change what it is given."""
    request, known = wanted.request, tick.pool.records.get(lease.id)
    asked = replace(known or LeaseEntry(), reason=request.reason, job_id=request.job_id, priority=wanted.priority)
    asked = replace(asked, minutes=_minutes(wanted.limit_s), least_minutes=_minutes(wanted.least_s))
    tick.pool.records[lease.id] = asked
    if lease.stage is not LeaseStage.WAITING:
        return []
    if not lease.priority:  # an administrator holds it
        return []
    if lease.is_blocked:
        _add_to_reason(
            tick, tick.jobs[request.job_id], f"Slurm keeps its lease, job {lease.id}, pending ({lease.reason})"
        )
    before = known or LeaseEntry("", "", lease.priority, _minutes(lease.limit_s or math.inf), asked.least_minutes)
    priority = wanted.priority if before.priority != wanted.priority or lease.is_deferred else None
    if (before.minutes, before.least_minutes) != (asked.minutes, asked.least_minutes):
        why = f"to serve job {request.job_id}"
        return [EditLease(lease.id, why, priority, wanted.limit_s, wanted.least_s)]
    return [EditLease(lease.id, f"to stand where job {request.job_id} stands", priority)] if priority else []


def _minutes(seconds: float) -> int:
    """0 is unlimited, as in Slurm."""
    return 0 if math.isinf(seconds) else math.ceil(seconds / 60)


def _submit(tick: Tick, wanted: _Wanted) -> Iterator[SubmitLease]:
    if setback := tick.pool.setback(wanted.scope.digest):
        if tick.jobs[wanted.request.job_id].waiting:
            tick.reasons[wanted.request.job_id] = f"no GPU can be borrowed: {setback.text}; tell an administrator"
    else:
        yield SubmitLease(wanted.scope, wanted.request.reason, wanted.priority, wanted.limit_s, wanted.least_s)


def _add_to_reason(tick: Tick, job: SlurmJob, text: str) -> None:
    if job.waiting and text not in tick.reasons.get(job.id, ""):
        tick.reasons[job.id] = "; ".join(filter(None, (tick.reasons.get(job.id), text)))


def problems(tick: Tick) -> Iterator[Problem]:
    blocked = {it.reason: it.id for it in tick.pool.leases.values() if it.is_blocked}
    for reason, lease_id in blocked.items():
        yield Problem(f"Slurm keeps the lease {lease_id} pending ({reason})", lease_setbacks.REFUSED_FIX)
