"""Adds a job's samples up, and says when the next one is due."""

from msgspec.structs import replace

from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.nvidia.driver import Reading

LOOK_S = 0.25
_SAMPLES_PER_AGE = 4  # a young job is sampled more often, so that a short one is measured too


class Tally:
    def __init__(self, run: WatchedRun, uuid: str) -> None:
        self.uuid, self._run = uuid, run
        self._samples = self._peak_mib = 0
        self._sampled_s, self._busy_s, self._timed_s = run.began_s, 0.0, 0.0

    def is_due(self, now_s: float, interval_s: float) -> bool:
        gap_s = min(interval_s, (self._sampled_s - self._run.began_s) / _SAMPLES_PER_AGE)
        return not 0 <= now_s - self._sampled_s < gap_s  # the clock may have been set back

    def add(self, now_s: float, reading: Reading) -> None:
        """A sample stands for the time since the last one."""
        if reading.use is not None and now_s > self._sampled_s:
            self._busy_s += reading.use * (now_s - self._sampled_s)
            self._timed_s += now_s - self._sampled_s
        self._samples, self._sampled_s = self._samples + 1, now_s
        self._peak_mib = max(self._peak_mib, reading.used_mib)

    def record(self, now_s: float, end: RunEnd) -> WatchedRun:
        use = round(self._busy_s / self._timed_s, 4) if self._timed_s else None
        return replace(self._run, ended_s=now_s, peak_mib=self._peak_mib, use=use, samples=self._samples, end=end)
