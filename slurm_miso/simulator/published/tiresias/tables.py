"""Tiresias's output tables."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from slurm_miso.policies.speed.curve import Vector
from slurm_miso.simulator.published.loop import ClusterSample, GangJob, Log
from slurm_miso.simulator.published.tiresias.gandiva import SET_SIZES
from slurm_miso.simulator.published.tiresias.network import network_loads
from slurm_miso.simulator.published.tiresias.simple import DEMAND_SIZES
from slurm_miso.simulator.traces.clusters import ClusterSpec
from slurm_miso.tables.rows import save_rows

_JOB = "time,job_id,num_gpu,submit_time,start_time,end_time,executed_time,JCT,duration,pending_time,preempt"
_CLUSTER = "time,idle_node,busy_node,full_node,idle_gpu,busy_gpu,pending_job,running_job,completed_job"
_NEVER_RESUME = ("fifo", "fjf", "lpjf")
_SYSTEM_GB = 2


class _NodeUsage(NamedTuple):
    """Each array has one entry for each node."""

    gpus: Vector
    cpus: Vector
    memory_gb: Vector
    network_mb: Vector


def write_tables(directory: Path, log: Log, cluster: ClusterSpec, schedule: str, scheme: str) -> None:
    counted = scheme == "count"
    columns = [*_JOB.split(","), *["resume"] * counted, "promote"]
    rows = (
        [*_job_row(job), *[0 if schedule in _NEVER_RESUME else job.starts] * counted, job.promotions]
        for job in log.finished
    )
    save_rows(directory / "job.csv", columns, rows)
    if schedule == "gpu-demands":
        columns = ["time", *(f"{size}-GPU" for size in DEMAND_SIZES)]
        save_rows(directory / "cluster.csv", columns, ((int(it.time_s), *it.extra) for it in log.samples))
    elif counted:
        save_rows(directory / "cluster.csv", _CLUSTER.split(","), (_counted_row(it, cluster) for it in log.samples))
    else:
        _write_node_tables(directory, log, cluster, is_gandiva=scheme == "gandiva")


def _job_row(job: GangJob) -> Sequence[object]:
    jct_s = job.end_s - job.submit_s
    times = job.submit_s, job.start_s, job.end_s, job.end_s - job.start_s, jct_s, job.work_s, jct_s - job.ran_s
    return int(job.end_s), job.record.id, job.gpus, *map(int, times), job.preemptions


def _cluster_row(it: ClusterSample, nodes: Sequence[int], spare_gpus: int) -> Sequence[object]:
    return int(it.time_s), *nodes, spare_gpus, it.busy_gpus, it.pending, it.running, it.completed


def _counted_row(it: ClusterSample, cluster: ClusterSpec) -> Sequence[object]:
    busy = math.ceil(it.busy_gpus / cluster.gpus_per_node)
    return _cluster_row(it, (len(cluster.node_gpus) - busy, busy, busy), cluster.gpus - it.busy_gpus)


def _write_node_tables(directory: Path, log: Log, cluster: ClusterSpec, *, is_gandiva: bool) -> None:
    sizes, nodes = np.array(cluster.node_gpus), range(len(cluster.node_gpus))
    in_sets = int((sizes == cluster.gpus_per_node).sum())

    def cluster_row(it: ClusterSample, use: _NodeUsage) -> Sequence[object]:
        busy = int(np.count_nonzero(use.gpus))
        counts = len(nodes) - busy, busy, int((use.gpus == sizes).sum())
        spare = (in_sets - it.extra[0]) * cluster.gpus_per_node if is_gandiva else cluster.gpus
        return *_cluster_row(it, counts, spare - it.busy_gpus), *it.extra[1:]

    def memory_row(use: _NodeUsage) -> list[float]:
        used = use.memory_gb[use.gpus > 0] + _SYSTEM_GB
        return list(np.percentile(used if len(used) else [0], [100, 99, 95, 50]).round(1).tolist())

    columns = _CLUSTER.split(",")
    if is_gandiva:
        columns = [*_CLUSTER.replace("idle_gpu", "fra_gpu").split(","), *(f"len_g{size}" for size in SET_SIZES)]
    save_rows(directory / "cluster.csv", columns, (cluster_row(*it) for it in _node_usages(log, len(nodes))))
    for name, headings, cells in (
        ("gpu", [f"gpu{node}" for node in nodes], lambda use: use.gpus.astype(int).tolist()),
        ("cpu", [f"cpu{node}" for node in nodes], lambda use: use.cpus.astype(int).tolist()),
        ("network", [f"{way}{it}" for it in nodes for way in ("in", "out")], lambda use: use.network_mb.repeat(2)),
        ("memory", ["max", "99th", "95th", "med"], memory_row),
    ):
        rows = ((int(it.time_s), *cells(use)) for it, use in _node_usages(log, len(nodes)))
        save_rows(directory / f"{name}.csv", ["time", *headings], rows)


def _node_usages(log: Log, nodes: int) -> Iterator[tuple[ClusterSample, _NodeUsage]]:
    edges = [(at_s, sign, it) for it in log.segments for at_s, sign in ((it.start_s, 1), (it.end_s, -1))]
    edges.sort(key=lambda edge: -edge[0])
    levels = np.zeros((4, nodes))
    use = _NodeUsage(*levels)
    for sample in log.samples:
        while edges and edges[-1][0] <= sample.time_s:
            _, sign, segment = edges.pop()
            for node in segment.placement.workers:
                use.gpus[node] += sign
            for node, cpus, memory_gb in segment.placement.host_resources:
                use.cpus[node] += sign * cpus
                use.memory_gb[node] += sign * memory_gb
            for node, mb in network_loads(segment.job.record, segment.placement).items():
                use.network_mb[node] += sign * mb
        yield sample, _NodeUsage(*(levels.round(1) + 0.0))  # adding 0.0 turns -0.0 into 0.0
