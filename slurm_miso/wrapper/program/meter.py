"""A program's steady speed, from its batch counts."""

import math
import statistics
from collections import deque

_STRETCHES_KEPT = 3000
_SHORTEST_STRETCH_S = 0.05  # lines that arrive in one burst are one sample
_PAUSE = 3.0  # times the usual time for a batch


class Meter:
    """Ignores the warm-up before the first batch, and unusually slow stretches such as an evaluation."""

    def __init__(self) -> None:
        self.first: int | None = None
        self.latest = 0
        self.second: int | None = None  # the first count that differs from `first`
        self.has_gone_back = False
        self.longest_s = 0.0  # between two counts
        self._mark: tuple[float, int] | None = None
        self._stretches: deque[tuple[float, int]] = deque(maxlen=_STRETCHES_KEPT)

    @property
    def is_working(self) -> bool:
        return self._mark is not None

    def add(self, at_s: float, batches: int) -> None:
        self.has_gone_back |= batches < self.latest
        self.latest = batches
        if self.second is None and self.first not in (None, batches):
            self.second = batches
        if self.first is None:
            self.first = batches
        elif self._mark is None or batches < self._mark[1]:  # a bar that starts again with each epoch
            self._mark = (at_s, batches) if batches != self.first or self._mark else None
        elif batches > self._mark[1] and at_s - self._mark[0] >= _SHORTEST_STRETCH_S:
            self.longest_s = max(self.longest_s, at_s - self._mark[0])
            self._stretches.append((at_s - self._mark[0], batches - self._mark[1]))
            self._mark = at_s, batches

    def seconds_until(self, end: int) -> float:
        """Pauses count here, and one more may come. Infinite until the speed is known."""
        if len(self._stretches) < 3:
            return math.inf
        each_s = sum(seconds for seconds, _ in self._stretches) / sum(batches for _, batches in self._stretches)
        return max(0, end - self.latest) * each_s + self.longest_s

    def rate(self) -> tuple[float | None, float]:
        """Returns batches per second, and the seconds of steady work over which that was measured."""
        if len(self._stretches) < 3:
            return None, 0.0
        usual_s = statistics.median(seconds / batches for seconds, batches in self._stretches)
        steady = [(seconds, batches) for seconds, batches in self._stretches if seconds / batches <= _PAUSE * usual_s]
        steady_s = sum(seconds for seconds, _ in steady)
        return sum(batches for _, batches in steady) / steady_s, steady_s
