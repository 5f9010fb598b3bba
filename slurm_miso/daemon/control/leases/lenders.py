"""Counts each pool node's GPUs: borrowed, held by whole-GPU jobs, free, and of no use to a lease."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmNode
from slurm_miso.model.geometry import GpuId, GpuModel, gpu_key
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.pool_listing import LeaseStage


@dataclass(frozen=True)
class Stock:
    model: GpuModel  # that of the GPU which a lease would most likely get
    free: int  # with the GPUs of leases that are starting, or being given back
    held_by_jobs: int
    spoiled: int  # the GPUs that Slurm could give a lease, and that we could not use: drained, failed, or not pooled
    why_closed: str  # why no lease should be sent here now


def stocks(tick: Tick, occupied: set[GpuId]) -> dict[str, Stock]:
    """For each pool node that is in service. `occupied` has the GPUs that jobs hold or are moving to."""
    pooled = defaultdict(list)
    for gpu_id in tick.gpus:
        if gpu_id in tick.pool.gpus:
            pooled[gpu_id[0]].append(gpu_id)
    running = Counter(it.node for it in tick.pool.leases.values() if it.stage is LeaseStage.RUNNING)
    allowed = tick.config.lease_partitions
    found = {}
    for name, gpu_ids in pooled.items():
        node = tick.input.cluster.nodes.get(name)
        if not (node and node.usable) or (allowed and node.partitions.isdisjoint(allowed)):
            continue
        if stock := _stock(tick, node, gpu_ids, occupied, running[name]):
            found[name] = stock
    return found


def _stock(tick: Tick, node: SlurmNode, pooled: list[GpuId], occupied: set[GpuId], leases: int) -> Stock | None:
    ours = [it for it in pooled if tick.is_in_service(it) or it in occupied or _is_stuck(tick, it)]
    good = [it for it in pooled if it not in ours and tick.is_in_order(it) and not tick.pool.setback(gpu_key(it))]
    model = next(filter(None, (tick.gpus[it].model for it in good + pooled)), None)
    if not model:
        return None
    held_by_jobs = max(0, node.used_gpus - leases)
    free, spoiled = max(0, node.gpus - held_by_jobs - len(ours)), max(0, node.gpus - len(ours) - len(good))
    why_closed = _why_closed(tick, node.name, free) or _why_spoiled(node.name, spoiled, len(good))
    return Stock(model, free, held_by_jobs, spoiled, why_closed)


def _is_stuck(tick: Tick, gpu_id: GpuId) -> bool:
    report = tick.gpus[gpu_id].lease
    return bool(report and report.state is LeaseState.STUCK)


def _why_closed(tick: Tick, node: str, free: int) -> str:
    """Slurm would give a new lease the same GPU as the last one, unless it now has none or more to choose from."""
    setback = tick.pool.setback(node)
    return setback.text if setback and 0 < free <= setback.free_gpus else ""


def _why_spoiled(node: str, spoiled: int, good: int) -> str:
    return f"the GPUs that {node} could lend are drained or out of service" if spoiled and not good else ""
