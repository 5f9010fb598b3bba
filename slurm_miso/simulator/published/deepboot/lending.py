"""DeepBoot's two loops: the training allocator each minute, and the inference placer at every event."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from slurm_miso.simulator.published.deepboot.allocator import (
    Nodes,
    TrainingJob,
    allocate,
    cheapest_loss,
    restart_delay_s,
)
from slurm_miso.simulator.published.deepboot.replicas import Replica, Replicas
from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.traces.scaling import Scaling, scaling_of

PLACERS = ("lend", "aryl", "random")
_PERIOD_S = 60


class DeepBoot(Scheduler):
    def __init__(self, placer: str, settings: SystemSettings) -> None:
        self._settings, self._sizes = settings, settings.cluster.node_gpus
        self._nodes = range(len(self._sizes))
        self._find_gpu = {"lend": self._lend, "aryl": self._aryl, "random": self._first_without_inference}[placer]
        self._replicas = Replicas(len(self._sizes), settings.protect_scale)
        self._most_held: dict[GangJob, int] = {}  # the training jobs, with the most GPUs that each has run on
        self._training_on = Counter[int]()
        self._requests: list[GangJob] = []
        self._serving: dict[GangJob, Replica] = {}

    def decision_time_s(self, at_s: float) -> float:
        return math.ceil(at_s)

    def can_ever_run(self, record: TraceRecord, cluster_gpus: int) -> bool:
        return True  # DeepBoot chooses each job's size itself

    def work_s(self, record: TraceRecord) -> float:
        """The job's work, in seconds on one GPU."""
        if record.is_inference:
            return record.duration_s
        scaling = self._scaling(record)
        return record.duration_s * scaling.at(record.gpus) if record.gpu_seconds else scaling.work_s

    def arrive(self, job: GangJob) -> None:
        if job.record.is_inference:
            self._requests.append(job)
        else:
            self._most_held[job] = 0

    def leave(self, job: GangJob, placement: Placement) -> None:
        if job.record.is_inference:
            self._replicas.finish(self._serving.pop(job), job.end_s)
        else:
            del self._most_held[job]
            self._training_on.subtract(placement.workers)

    def allocate(self, state: ClusterState) -> float:
        self._replicas.age(state.now_s)
        self._requests = [job for job in self._requests if not self._serve(state, job)]
        if self._most_held and state.now_s % _PERIOD_S == 0:
            jobs = self._least_served_first(state.now_s)
            for job, nodes in zip(
                jobs, allocate(self._training_jobs(jobs, state.now_s), self._lendable_gpus()), strict=True
            ):
                self._resize(state, job, nodes)
            self._replicas.evict_beyond(
                [room - self._training_on[node] for node, room in enumerate(self._lendable_gpus())]
            )
        wakes_s = [math.ceil(it.sleeps_at_s) for it in self._replicas.protected()] if self._requests else []
        return min([*wakes_s, (state.now_s // _PERIOD_S + 1) * _PERIOD_S if self._most_held else math.inf])

    def _scaling(self, record: TraceRecord) -> Scaling:
        """An inference service named `infer-MODEL-N` uses the timings of MODEL."""
        name = record.workload.removeprefix("infer-").rsplit("-", 1)[0] if record.is_inference else record.workload
        return scaling_of(name, self._settings.scalings)

    def _lendable_gpus(self) -> list[int]:
        return [size - len(awake) for size, awake in zip(self._sizes, self._replicas.awake, strict=True)]

    def _least_served_first(self, now_s: float) -> list[GangJob]:
        return sorted(self._most_held, key=lambda job: (job.gpu_s + job.held * (now_s - job.since_s), job.submit_s))

    def _training_jobs(self, jobs: Sequence[GangJob], now_s: float) -> list[TrainingJob]:
        fair = max(1, math.ceil(sum(self._lendable_gpus()) / max(1, len(jobs))))
        training_jobs = []
        for job in jobs:
            if job.placement and now_s > job.ready_s:
                self._most_held[job] = max(self._most_held[job], job.held)
            scaling, most = self._scaling(job.record), self._most_held[job]
            cap = max(1, 2 * most, job.held)
            speedups = np.array(scaling.speedups[:cap]) / scaling.at(fair) if most else np.arange(1, cap + 1) / fair
            holds = job.placement.workers if job.placement else ()
            training_jobs.append(TrainingJob(speedups, now_s - job.submit_s, max(0, job.starts - 1), holds))
        return training_jobs

    def _resize(self, state: ClusterState, job: GangJob, nodes: Nodes) -> None:
        before = job.placement.workers if job.placement else ()
        if nodes == before:
            return
        self._training_on.subtract(before)
        self._training_on.update(nodes)
        if not nodes:
            state.stop(job)
            return
        scaling, settings = self._scaling(job.record), self._settings
        short_s = settings.fast_restart_s
        delay_s = restart_delay_s(
            len(before),
            len(nodes),
            _or_default(scaling.restart_s, settings.restart_s),
            None if short_s is None else _or_default(scaling.fast_restart_s, short_s),
        )
        state.run(job, Placement(nodes), scaling.at(len(nodes)), delay_s)

    def _serve(self, state: ClusterState, request: GangJob) -> bool:
        replica, delay_s = self._replicas.reuse(request.record.workload), 0.0
        if not replica:
            node = self._find_gpu(state)
            if node is None:
                return False
            if not self._empty_on(node):
                del self._replicas.asleep[node][0]
            replica = self._replicas.start(request.record.workload, node)
            delay_s = _or_default(self._scaling(request.record).cold_start_s, self._settings.cold_start_s)
        self._serving[request] = replica
        state.run(request, Placement((replica.node,)), delay_s=delay_s)
        return True

    def _empty_on(self, node: int) -> int:
        replicas = len(self._replicas.awake[node]) + len(self._replicas.asleep[node])
        return self._sizes[node] - self._training_on[node] - replicas

    # Each of the three placers returns a node that has an empty GPU or a sleeping replica, making room if it must.

    def _lend(self, state: ClusterState) -> int | None:
        nodes = [it for it in self._nodes if self._empty_on(it)] or [
            it for it in self._nodes if self._replicas.asleep[it]
        ]
        if nodes:
            return min(nodes, key=self._training_on.__getitem__)
        jobs = self._least_served_first(state.now_s) if self._training_on.total() else []
        donor = cheapest_loss(self._training_jobs(jobs, state.now_s))
        return None if donor is None else self._take_from(state, jobs[donor], min(_workers(jobs[donor])))

    def _aryl(self, state: ClusterState) -> int | None:
        room = self._lendable_gpus()
        nodes = [node for node in self._nodes[len(room) // 2 :] if room[node]]
        node = min(nodes, key=self._training_on.__getitem__, default=None)
        for job in self._most_held if nodes else ():
            self._resize(state, job, tuple(it for it in _workers(job) if it != node))
        return node

    def _first_without_inference(self, state: ClusterState) -> int | None:
        node = next((node for node, room in enumerate(self._lendable_gpus()) if room), None)
        if node is None or self._empty_on(node) or self._replicas.asleep[node]:
            return node
        return self._take_from(state, next(job for job in self._most_held if node in _workers(job)), node)

    def _take_from(self, state: ClusterState, job: GangJob, node: int) -> int:
        kept = list(_workers(job))
        kept.remove(node)
        self._resize(state, job, tuple(kept))
        return node


def _workers(job: GangJob) -> Nodes:
    return job.placement.workers if job.placement else ()


def _or_default(own_s: float | None, default_s: float) -> float:
    return default_s if own_s is None else own_s
