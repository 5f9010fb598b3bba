"""`multi-dlas-gpu`: the jobs of each size run dlas-gpu inside a reservation of their own."""

import math
from collections import Counter
from collections.abc import Mapping

from slurm_miso.simulator.published.loop import ClusterState, GangJob, Placement, Scheduler
from slurm_miso.simulator.published.tiresias.dlas import Dlas

_PERIOD_S, _LIMIT = 600, 3600


def reservations(gpus: int, demand: Mapping[int, int], used: Mapping[int, int]) -> dict[int, int]:
    total, pool, reserved = sum(demand.values()), gpus - sum(used.values()), {}
    for size in sorted(demand, key=lambda size: (demand[size], size != 8, size)):
        percent = (200 * demand[size] + total) // (2 * total)  # rounded half up
        target = min(percent * gpus // 100 // size * size, demand[size])
        more = min(max(0, target - used[size]), pool // size * size)
        reserved[size] = used[size] + more
        pool -= more
    while short := [size for size in sorted(demand) if reserved[size] < demand[size] and size <= pool]:
        for size in short:
            if size <= pool:
                reserved[size] += size
                pool -= size
    return reserved


class MultiDlas(Scheduler):
    def __init__(self, gpus: int, *, exact: bool) -> None:
        self._gpus, self._exact = gpus, exact
        self._groups: dict[int, Dlas] = {}
        self._demand: Counter[int] = Counter()

    def arrive(self, job: GangJob) -> None:
        if job.gpus not in self._groups:
            self._groups[job.gpus] = Dlas(0, limits=[_LIMIT], exact=self._exact)
        self._groups[job.gpus].arrive(job)
        self._demand[job.gpus] += job.gpus

    def leave(self, job: GangJob, placement: Placement) -> None:
        self._groups[job.gpus].leave(job, placement)
        self._demand[job.gpus] -= job.gpus

    def allocate(self, state: ClusterState) -> float:
        if not self._demand.total():
            return math.inf
        wakes_s = [group.allocate(state) for group in self._groups.values()]
        if state.now_s and state.now_s % _PERIOD_S == 0:
            used = {size: group.used_gpus for size, group in self._groups.items()}
            for size, reserved in reservations(self._gpus, self._demand, used).items():
                self._groups[size].gpus = reserved
            wakes_s = [group.allocate(state) for group in self._groups.values()]
        return min(*wakes_s, (state.now_s // _PERIOD_S + 1) * _PERIOD_S)
