"""A queue that finds the first job that fits without scanning the larger jobs ahead of it."""

import heapq
import math
from collections.abc import Sequence

from slurm_miso.simulator.published.loop import GangJob


class WaitQueue:
    def __init__(self) -> None:
        self._by_size: dict[int, list[tuple[int, GangJob]]] = {}
        self._ranks: dict[GangJob, int] = {}
        self._front = self._back = 0

    def __len__(self) -> int:
        return len(self._ranks)

    def in_order(self) -> list[GangJob]:
        return sorted(self._ranks, key=self._ranks.__getitem__)

    def append(self, job: GangJob) -> None:
        self._back += 1
        self._put(job, self._back)

    def prepend(self, jobs: Sequence[GangJob]) -> None:
        for job in reversed(jobs):
            self._front -= 1
            self._put(job, self._front)

    def remove(self, job: GangJob) -> None:
        del self._ranks[job]
        heap = self._by_size[job.gpus]
        while heap and self._ranks.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        if not heap:
            del self._by_size[job.gpus]

    def first(self, most_gpus: float = math.inf) -> GangJob | None:
        heads = [heap[0] for size, heap in self._by_size.items() if size <= most_gpus]
        return min(heads)[1] if heads else None

    def _put(self, job: GangJob, rank: int) -> None:
        self._ranks[job] = rank
        heapq.heappush(self._by_size.setdefault(job.gpus, []), (rank, job))
