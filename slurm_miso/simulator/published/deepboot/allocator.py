"""How many GPUs each training job gets, and on which nodes. Pure functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from slurm_miso.policies.speed.curve import Vector

Nodes = tuple[int, ...]  # a node for each GPU
_RESTART_PENALTY_S = 10
_TOLERANCE = 1e-9


@dataclass(frozen=True, slots=True)
class TrainingJob:
    speedups: Vector  # for 1, 2, ... GPUs, up to its cap
    age_s: float
    restarts: int
    holds: Nodes = ()

    @property
    def values(self) -> Vector:
        """The job's value on 0, 1, ... GPUs. Every count except its current one is discounted for the restart."""
        factor = max(self.age_s - _RESTART_PENALTY_S * self.restarts, 0) / (self.age_s + _RESTART_PENALTY_S)
        values = np.concatenate(([0.0], self.speedups * factor))
        if 0 < len(self.holds) < len(values):
            values[len(self.holds)] = self.speedups[len(self.holds) - 1]
        return values


def knapsack(values: Sequence[Vector], capacity: int) -> list[int]:
    """Chooses a GPU count for each job that maximises the total value.

    On a tie, later jobs choose first. Each takes the fewest GPUs that reach the optimum, and 0 only if no other
    count does.
    """
    best_counts = [1 + int(np.argmax(it[1:] >= it[1:].max() - _TOLERANCE)) for it in values]
    if sum(best_counts) <= capacity:
        return best_counts
    widest = max(map(len, values))
    # best[j, widest + c] is the highest value of the first j jobs on c GPUs. The padding stands for c below 0.
    best = np.full((len(values) + 1, widest + capacity + 1), -np.inf)
    best[0, widest:] = 0
    shifted = sliding_window_view(best, capacity + 1, axis=1)[:, ::-1]  # shifted[j, w, c] is the best of c - w
    for job, own in enumerate(values):
        best[job + 1, widest:] = (shifted[job, : len(own)] + own[:, None]).max(axis=0)
    counts, left = [], capacity
    for job in reversed(range(len(values))):
        totals = shifted[job, 1 : len(values[job]), left] + values[job][1:]
        reaches = totals >= best[job + 1, widest + left] - _TOLERANCE
        counts.append(1 + int(reaches.argmax()) if reaches.any() else 0)
        left -= counts[-1]
    return counts[::-1]


def allocate(jobs: Sequence[TrainingJob], room: Sequence[int]) -> list[Nodes]:
    """`jobs` are sorted least served first. `room` is each node's GPUs minus its running and protected replicas."""
    counts = knapsack([job.values for job in jobs], sum(room))
    free = list(room)
    placed = {position: job.holds for position, job in enumerate(jobs) if len(job.holds) == counts[position]}
    for holds in placed.values():
        for node in holds:
            free[node] -= 1
    for position in sorted(range(len(jobs)), key=counts.__getitem__):
        if position not in placed:
            placed[position] = _take(free, counts[position])
    return [placed[position] for position in range(len(jobs))]


def _take(free: list[int], count: int) -> Nodes:
    """Takes GPUs from the fullest node that has enough. If none has, it empties the freest node and repeats."""
    taken: list[int] = []
    while need := count - len(taken):
        node = free.index(min((room for room in free if room >= need), default=max(free)))
        taken += [node] * min(need, free[node])
        free[node] -= min(need, free[node])
    return tuple(sorted(taken))


def cheapest_loss(jobs: Sequence[TrainingJob]) -> int | None:
    """The position of the job that loses least by giving up one GPU. The first job wins a tie."""
    chosen, least = None, math.inf
    for position, job in enumerate(jobs):
        if held := len(job.holds):
            loss = job.speedups[held - 1] - (job.speedups[held - 2] if held > 1 else 0)
            if loss < least - _TOLERANCE:
                chosen, least = position, loss
    return chosen


def restart_delay_s(before: int, after: int, full_s: float, short_s: float | None) -> float:
    """`short_s` is the delay of fast elasticity, if it is on."""
    if short_s is None or before in (0, after):
        return full_s
    return short_s if after < before else short_s + math.floor(max(0, full_s - short_s) * (after - before) / after)
