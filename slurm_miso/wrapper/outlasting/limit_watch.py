"""Follows the job's time limit, which `scontrol`, the daemon and a suspension can all change."""

import threading
import time
from contextlib import suppress

from slurm_miso.errors import MisoError
from slurm_miso.slurm.own_job import OwnJobClient, TimeLimit

_SHORTEST_POLL_S, _LONGEST_POLL_S = 5.0, 120.0


class LimitWatch:
    """It asks Slurm more often as the limit comes nearer. While Slurm does not answer, the last answer holds."""

    def __init__(self, slurm: OwnJobClient) -> None:
        self._slurm = slurm
        self.latest: TimeLimit | None = None
        self._closing = threading.Event()

    def start(self) -> None:
        """The wrapper must have blocked its signals, or this thread would die of them and take the wrapper along."""
        threading.Thread(target=self._watch, daemon=True).start()

    def left_s(self) -> float | None:
        """None if there is no limit, or none is known. It is negative until Slurm acts on a limit that has passed."""
        latest = self.latest
        return latest.end_s - time.monotonic() if latest and latest.end_s else None

    def close(self) -> None:
        self._closing.set()

    def _watch(self) -> None:
        while True:
            with suppress(MisoError, OSError):
                self.latest = self._slurm.time_limit() or self.latest
            left_s = self.left_s()
            wait_s = _LONGEST_POLL_S if left_s is None else abs(left_s) / 4
            if self._closing.wait(min(max(wait_s, _SHORTEST_POLL_S), _LONGEST_POLL_S)):
                return
