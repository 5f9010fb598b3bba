"""Measures how long each NVML function takes."""

import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass(frozen=True)
class CallTimes:
    count: int
    median_s: float
    longest_s: float


@contextmanager
def timing_nvml_calls() -> Iterator[dict[str, CallTimes]]:
    """The dictionary is filled in when the block ends."""
    durations: dict[str, list[float]] = defaultdict(list)
    began_s: list[float] = []

    def observe(frame: FrameType, event: str, _: object) -> None:
        name = frame.f_code.co_name
        if name.startswith("nvml") and frame.f_globals.get("__name__") == "pynvml":
            if event == "call":
                began_s.append(time.monotonic())
            elif event == "return":
                durations[name].append(time.monotonic() - began_s.pop())

    times: dict[str, CallTimes] = {}
    sys.setprofile(observe)
    try:
        yield times
    finally:
        sys.setprofile(None)
        for name, seconds in sorted(durations.items()):
            times[name] = CallTimes(len(seconds), round(statistics.median(seconds), 6), round(max(seconds), 6))
