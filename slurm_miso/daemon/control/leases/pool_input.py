"""Adds the pool to the snapshot: the leases of the borrowed GPUs, the GPUs that Slurm has, and who waits for them."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, partial

from msgspec.structs import replace

from slurm_miso.daemon.control.leases import preemption_rules
from slurm_miso.daemon.control.leases.lenders import Stock
from slurm_miso.daemon.control.planning.view import View
from slurm_miso.daemon.control.slurm_rules import node_choice
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, SlurmNode
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.lease import LEASE_RAM_MIB
from slurm_miso.model.pool import LeaseTerm, Lender, Pool, WholeGpuJob
from slurm_miso.model.pool_listing import GpuJob, LeaseStage
from slurm_miso.model.precedence import EVICTING
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.queue import rank_from

_SCHEDULING_S = 10  # by then Slurm has started a lease, unless it is keeping the GPU for another job
_LEAVING_S = 120  # for the requeue and the epilog of a job that has saved
_WAITING_SHOWN = 500
_NEEDS_A_WHOLE_NODE = (
    "the job asks for a whole node (--exclusive, or all of its CPUs or memory), but the lease that borrows its GPU "
    "needs one core there too. Ask for less, or for --gres=gpu:1"
)


def notice_s(tick: Tick) -> float:
    return tick.config.save_timeout_s + _LEAVING_S


def with_pool(tick: Tick, view: View, stocks: Mapping[str, Stock], occupied: set[GpuId]) -> View:
    if not tick.pool.gpus:
        return view
    gpus = []
    for gpu in view.snapshot.gpus:
        if gpu.id not in tick.pool.gpus:
            gpus.append(gpu)
        elif tick.is_in_service(gpu.id) or gpu.id in occupied:
            gpus.append(_with_lease(tick, gpu))
    pool = Pool(
        lenders=tuple(_lenders(tick, stocks)),
        waiting=_waiting(tick, stocks, view.qos_depths),
        max_leases=tick.config.max_leases or None,
        notice_s=notice_s(tick),
    )
    jobs, too_large = _beside_leases(tick, view.snapshot)
    return dataclasses.replace(
        view,
        snapshot=replace(view.snapshot, gpus=tuple(gpus), jobs=tuple(_under_own_class(tick, jobs)), pool=pool),
        left_out={**view.left_out, **dict.fromkeys(too_large, _NEEDS_A_WHOLE_NODE)},
    )


def _with_lease(tick: Tick, gpu: Gpu) -> Gpu:
    lease = tick.pool.lease_on(gpu.id)
    if not (lease and tick.pool.is_borrowed(gpu.id)):
        return replace(gpu, lease=LeaseTerm(tick.now_s))
    return replace(gpu, lease=LeaseTerm(lease.until_s, preemptible=preemption_rules.is_preemptible(tick, lease)))


def _under_own_class(tick: Tick, jobs: list[Job]) -> list[Job]:
    """A job that cannot save goes only under a lease that the same jobs can preempt as could preempt its own."""
    if not tick.input.cluster.precedence.preempts_by:
        return jobs
    of_other_classes = cache(partial(preemption_rules.gpus_of_other_classes, tick))

    def restricted(job: Job) -> Job:
        if job.resizable or job.place:
            return job
        return replace(job, barred_gpus=of_other_classes(preemption_rules.class_for(tick, tick.jobs[job.id])))

    return list(map(restricted, jobs))


def _lenders(tick: Tick, stocks: Mapping[str, Stock]) -> Iterator[Lender]:
    ends_s: defaultdict[str, list[float]] = defaultdict(list)
    for job in (job for job in tick.pool.gpu_jobs if job.is_running):
        for node in job.nodes:
            ends_s[node] += [math.inf if job.limit_s is None else job.ends_s or math.inf] * job.gpus_per_node
    slow = _slow_to_lend(tick)
    for name, stock in stocks.items():
        # The list of jobs may be older than the node's count, which decides.
        known_s = tuple(sorted(ends_s[name])[: stock.held_by_jobs])
        busy_until_s = known_s + (math.inf,) * (stock.held_by_jobs - len(known_s))
        lends_at_once = not stock.why_closed and not (stock.free and name in slow)
        yield Lender(name, stock.model, stock.free, busy_until_s, lends_at_once, _lends_only_for_preemption(tick, name))


def _lends_only_for_preemption(tick: Tick, node: str) -> bool:
    """A lease is in its job's partition, and so as safe as that job, unless the site names the partitions."""
    cluster = tick.input.cluster
    names = cluster.nodes[node].partitions.intersection(tick.config.lease_partitions)
    return bool(names) and all(cluster.precedence.preempt_mode((it,), "") in EVICTING for it in names)


def _slow_to_lend(tick: Tick) -> set[str]:
    """The nodes for which a lease has been refused, or has waited for a while."""
    waiting = (it for it in tick.pool.leases.values() if it.stage is LeaseStage.WAITING)
    scopes = {it.scope for it in waiting if it.is_blocked or tick.now_s > it.submitted_s + _SCHEDULING_S}
    return {
        node
        for key, nodes in tick.ledger.lease_scopes.items()
        if key in scopes or tick.pool.setback(key)
        for node in nodes
    }


def _waiting(tick: Tick, stocks: Mapping[str, Stock], qos_depths: Counter[str]) -> tuple[WholeGpuJob, ...]:
    nodes, tier = [tick.input.cluster.nodes[name] for name in stocks], cache(tick.input.cluster.precedence.tier)
    pending = (job for job in tick.pool.gpu_jobs if not job.is_running and job.id not in tick.jobs)
    allowed: dict[object, tuple[frozenset[str], int]] = {}
    found = []

    def position(job: GpuJob) -> tuple[tuple[int, ...], int]:
        return rank_from(qos_depths[job.qos], tier(job.partitions), job.priority), job.submitted_s

    for job in sorted(pending, key=position):
        key = job.partitions, job.constraint, job.reservation, job.gpu_type, job.nodes, job.node_count
        if key not in allowed:
            suitable = [node for node in nodes if _suits(job, node)]
            allowed[key] = frozenset(it.name for it in suitable), max((it.gpus for it in suitable), default=0)
        names, most = allowed[key]
        if not most:
            continue
        # Slurm shows --gpus=8 as one node, though it spreads the job over as many as it needs.
        node_count = max(job.node_count, -(-job.gpus_per_node * job.node_count // most))
        per_node = most if job.exclusive else -(-job.gpus_per_node * job.node_count // node_count)
        found.append(
            WholeGpuJob(
                id=job.id,
                submitted_s=job.submitted_s,
                gpus_per_node=per_node,
                node_count=node_count,
                limit_s=job.limit_s,
                priority=job.priority,
                tier=tier(job.partitions),
                nodes=None if len(names) == len(nodes) else names,
                qos_depth=qos_depths[job.qos],
            )
        )
        if len(found) == _WAITING_SHOWN:
            break
    return tuple(found)


def _suits(job: GpuJob, node: SlurmNode) -> bool:
    return (
        (len(job.nodes) < job.node_count or node.name in job.nodes)
        and (job.reservation in node.reservations if job.reservation else not node.reservations)
        and node_choice.suits(node, job.partitions, job.constraint, job.gpu_type)
    )


def _beside_leases(tick: Tick, snapshot: Snapshot) -> tuple[list[Job], list[str]]:
    """Keeps a job that leaves no room for a lease away from the nodes that have only the pool's GPUs.

    Returns the jobs, and the ids of the waiting ones that are left with no node.
    """
    nodes, dedicated = tick.input.cluster.nodes, tick.config.dedicated.nodes
    lending = [nodes[name] for name in tick.pool.gpus.nodes if name in nodes and name not in dedicated]

    @cache
    def too_small(needs: tuple[bool, int, int]) -> frozenset[str]:
        exclusive, cpus, ram_mib = needs
        return frozenset(
            it.name
            for it in lending
            if exclusive or cpus > it.cpus - it.threads or (it.ram_mib and ram_mib > it.ram_mib - LEASE_RAM_MIB)
        )

    jobs, too_large = [], []
    for job in snapshot.jobs:
        barred = too_small(_needs(tick.jobs[job.id]))
        if not barred or job.nodes == frozenset():
            jobs.append(job)
            continue
        left = frozenset(job.nodes or tick.models_on) - barred
        if left or job.place:
            jobs.append(replace(job, nodes=left))
        else:
            too_large.append(job.id)
    return jobs, too_large


def _needs(job: SlurmJob) -> tuple[bool, int, int]:
    return job.exclusive, job.cpus, job.ram_mib
