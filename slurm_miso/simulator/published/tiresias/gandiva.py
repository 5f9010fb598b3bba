"""`gandiva`: jobs of one size share sets of whole nodes, and take turns on a set that is overloaded."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.traces.clusters import ClusterSpec
from slurm_miso.simulator.traces.records import TraceRecord

SET_SIZES = (1, 2, 4, 8, 16, 32, 64)
_TICK_S, _TURN_S = 10, 60


@dataclass(eq=False)
class _NodeSet:
    nodes: list[int]
    slots: int
    jobs: list[GangJob] = field(default_factory=list)  # the first `slots` of them run


class Gandiva(Scheduler):
    def __init__(self, cluster: ClusterSpec) -> None:
        self._per_node = cluster.gpus_per_node
        self._free = [node for node, gpus in enumerate(cluster.node_gpus) if gpus == self._per_node]
        self._gpus = len(self._free) * self._per_node
        self._sets: defaultdict[int, list[_NodeSet]] = defaultdict(list)
        self._waiting: list[GangJob] = []

    def decision_time_after_end_s(self, at_s: float) -> float:
        return math.ceil(at_s / _TICK_S) * _TICK_S

    def can_ever_run(self, record: TraceRecord, cluster_gpus: int) -> bool:
        return record.gpus <= self._gpus

    def arrive(self, job: GangJob) -> None:
        self._waiting.append(job)

    def leave(self, job: GangJob, placement: Placement) -> None:
        next(it for it in self._sets[job.gpus] if job in it.jobs).jobs.remove(job)

    def allocate(self, state: ClusterState) -> float:
        for size, sets in self._sets.items():
            for node_set in [it for it in sets if not it.jobs]:
                self._close(size, node_set)
        self._waiting = [job for job in self._waiting if not self._join(job)]
        self._resize()
        self._waiting = [job for job in self._waiting if not self._join(job)]
        overloaded = [it for sets in self._sets.values() for it in sets if len(it.jobs) > it.slots]
        for node_set in overloaded if state.now_s % _TURN_S == 0 else ():
            node_set.jobs.sort(key=lambda job: job.placement is not None)
        for sets in self._sets.values():
            for node_set in sets:
                self._run(state, node_set)
        return (state.now_s // _TURN_S + 1) * _TURN_S if overloaded else math.inf

    def extra_figures(self) -> tuple[int, ...]:
        return len(self._free), *(len(self._sets.get(size, ())) for size in SET_SIZES)

    def _join(self, job: GangJob) -> bool:
        lightest = min(self._sets[job.gpus], key=lambda it: len(it.jobs), default=None)
        has_spare_slot = lightest and len(lightest.jobs) + 1 < lightest.slots
        chosen = lightest if has_spare_slot else self._open(job.gpus) or lightest
        if chosen:
            chosen.jobs.append(job)
        return chosen is not None

    def _resize(self) -> None:
        """Each size moves toward its demand, or its proportional share if that is less. Shrinking comes first."""
        jobs = {size: [job for it in sets for job in it.jobs] for size, sets in self._sets.items() if sets}
        total = sum(size * len(own) for size, own in jobs.items())
        targets = {}
        for size, own in jobs.items():
            gpus = min(size * len(own), size * len(own) * self._gpus // total)
            targets[size] = max(1, math.ceil(gpus / (size * self._sets[size][0].slots)))
        for size in sorted(jobs, key=lambda size: targets[size] - len(self._sets[size])):
            sets = self._sets[size]
            before = len(sets)
            while len(sets) > targets[size]:
                self._close(size, sets[-1])
            while len(sets) < targets[size] and self._open(size):
                pass
            loads = [len(it.jobs) for it in sets]
            if len(sets) != before or min(loads) < sets[0].slots < max(loads):
                jobs[size].sort(key=lambda job: job.placement is None)
                for position, node_set in enumerate(sets):
                    node_set.jobs = jobs[size][position :: len(sets)]

    def _open(self, size: int) -> _NodeSet | None:
        count = math.ceil(size / self._per_node)
        if count > len(self._free):
            return None
        self._sets[size].append(_NodeSet(self._free[:count], count * self._per_node // size))
        del self._free[:count]
        return self._sets[size][-1]

    def _close(self, size: int, node_set: _NodeSet) -> None:
        self._sets[size].remove(node_set)
        self._free = sorted(self._free + node_set.nodes)

    def _run(self, state: ClusterState, node_set: _NodeSet) -> None:
        for job in node_set.jobs[node_set.slots :]:
            state.stop(job)
        for job in node_set.jobs[: node_set.slots]:
            state.run(job, Placement(tuple(node_set.nodes[gpu // self._per_node] for gpu in range(job.gpus))))
