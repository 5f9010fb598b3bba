"""The placement schemes: where a job's workers and parameter servers go."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache

from slurm_miso.simulator.published.loop import ANYWHERE, GangJob, Placement
from slurm_miso.simulator.published.tiresias.network import network_loads
from slurm_miso.simulator.traces.clusters import ClusterSpec

_WORKER_CPUS, _SERVER_CPUS, _ONE_NODE_GB = 2, 4, 5.0
_PAIR_CPUS = _WORKER_CPUS + _SERVER_CPUS


class Nodes:
    """The free GPUs, CPUs and memory of each node, and its network load."""

    def __init__(self, cluster: ClusterSpec, scheme: str, seed: int) -> None:
        self.cluster, self.random = cluster, random.Random(seed)
        self._placer, self._total = PLACERS[scheme], cluster.gpus
        self._only_counts = scheme == "count"
        self.all = range(0 if self._only_counts else len(cluster.node_gpus))
        self.clear()

    def clear(self) -> None:
        self.free_gpus = self._total
        self.gpus = [self.cluster.node_gpus[node] for node in self.all]
        self.cpus = [self.cluster.cpus_per_node for _ in self.all]
        self.memory_gb = [self.cluster.memory_gb_per_node for _ in self.all]
        self.network_mb = [0.0 for _ in self.all]

    def place(self, job: GangJob) -> Placement | None:
        placement = self._placer(self, job.gpus) if job.gpus <= self.free_gpus else None
        if placement:
            self._count(job, placement, -1)
        return placement

    def release(self, job: GangJob, placement: Placement) -> None:
        self._count(job, placement, 1)

    def fits(self, node: int, gpus: int, cpus: int, memory_gb: float = 0.0) -> bool:
        return self.gpus[node] >= gpus and self.cpus[node] >= cpus and self.memory_gb[node] >= memory_gb - 1e-6

    def from_random_start(self) -> list[int]:
        first = self.random.randrange(len(self.all))
        return [*self.all[first:], *self.all[:first]]

    def _count(self, job: GangJob, placement: Placement, sign: int) -> None:
        self.free_gpus += sign * job.gpus
        if self._only_counts:
            return
        for node in placement.workers:
            self.gpus[node] += sign
        for node, cpus, memory_gb in placement.host_resources:
            self.cpus[node] += sign * cpus
            self.memory_gb[node] += sign * memory_gb
        for node, mb in network_loads(job.record, placement).items():
            self.network_mb[node] = round(self.network_mb[node] - sign * mb, 1)


@cache
def _anywhere(gpus: int) -> Placement:
    return Placement((ANYWHERE,) * gpus)


def _cpus_per_gpu(gpus: int) -> int:
    """A job of one GPU has no parameter server."""
    return _WORKER_CPUS if gpus == 1 else _PAIR_CPUS


def _paired(workers: Sequence[int], memory_gb: Callable[[int], float] = lambda _: 0.0) -> Placement:
    """A placement in which each parameter server is on its worker's node."""
    host_resources = tuple(
        (node, here * _cpus_per_gpu(len(workers)), memory_gb(here)) for node, here in Counter(workers).items()
    )
    return Placement(tuple(workers), tuple(workers) if len(workers) > 1 else (), host_resources)


def _yarn(nodes: Nodes, gpus: int) -> Placement | None:
    per_node, per_switch = nodes.cluster.gpus_per_node, nodes.cluster.nodes_per_switch
    if gpus <= per_node:
        node = next((it for it in nodes.all if nodes.fits(it, gpus, gpus * _cpus_per_gpu(gpus), _ONE_NODE_GB)), None)
        return None if node is None else _paired([node] * gpus, lambda _: _ONE_NODE_GB)
    gb_per_gpu = 11 + 0.1 * gpus

    def takes(node: int, count: int) -> bool:
        return nodes.fits(node, count, count * _PAIR_CPUS, count * gb_per_gpu)

    whole, rest = divmod(gpus, per_node)
    for first in nodes.all[::per_switch]:
        switch = nodes.all[first : first + per_switch]
        full = [node for node in switch if takes(node, per_node)][:whole]
        last = [node for node in switch if rest and node not in full and takes(node, rest)][:1]
        workers = [node for node in full for _ in range(per_node)] + last * rest
        if len(workers) == gpus:
            return _paired(workers, lambda here: here * gb_per_gpu)
    return None


def _random(nodes: Nodes, gpus: int) -> Placement | None:
    taken_gpus, taken_cpus = Counter[int](), Counter[int]()
    chosen = []
    for gpu, cpus in [(1, _WORKER_CPUS)] * gpus + [(0, _SERVER_CPUS)] * (gpus if gpus > 1 else 0):
        scan = nodes.from_random_start()
        node = next((it for it in scan if nodes.fits(it, taken_gpus[it] + gpu, taken_cpus[it] + cpus)), None)
        if node is None:
            return None
        chosen.append(node)
        taken_gpus[node] += gpu
        taken_cpus[node] += cpus
    host_resources = tuple((node, cpus, 0.0) for node, cpus in taken_cpus.items())
    return Placement(tuple(chosen[:gpus]), tuple(chosen[gpus:]), host_resources)


def _consolidated_random(nodes: Nodes, gpus: int) -> Placement | None:
    whole, rest = divmod(gpus, nodes.cluster.gpus_per_node)
    workers: list[int] = []
    for chunk in [nodes.cluster.gpus_per_node] * whole + [rest] * bool(rest):
        scan = (it for it in nodes.from_random_start() if it not in workers)
        workers += [it for it in scan if nodes.fits(it, chunk, chunk * _cpus_per_gpu(gpus))][:1] * chunk
    placement = _filled(nodes, gpus, nodes.from_random_start(), workers)
    if not placement:
        return None
    return placement._replace(servers=tuple(nodes.random.sample(placement.servers, len(placement.servers))))


def _balance(nodes: Nodes, gpus: int) -> Placement | None:
    """Uses a single node if one fits, which adds no traffic. Otherwise uses the nodes with the least traffic."""
    alone = [node for node in nodes.all if nodes.fits(node, gpus, gpus * _cpus_per_gpu(gpus))]
    return _filled(nodes, gpus, alone or sorted(nodes.all, key=lambda it: (nodes.network_mb[it], -nodes.gpus[it])))


def _filled(nodes: Nodes, gpus: int, order: Iterable[int], already_placed: Sequence[int] = ()) -> Placement | None:
    workers = list(already_placed)
    for node in order:
        room = min(nodes.gpus[node], nodes.cpus[node] // _cpus_per_gpu(gpus)) - already_placed.count(node)
        workers += [node] * min(room, gpus - len(workers))
        if len(workers) == gpus:
            return _paired(workers)
    return None


PLACERS: dict[str, Callable[[Nodes, int], Placement | None]] = {
    "count": lambda _, gpus: _anywhere(gpus),
    "yarn": _yarn,
    "random": _random,
    "crandom": _consolidated_random,
    "greedy": lambda nodes, gpus: _filled(nodes, gpus, nodes.all),
    "balance": _balance,
}
