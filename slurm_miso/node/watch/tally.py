"""Adds a job's samples up, and says when the next one is due."""

from collections import defaultdict

from msgspec.structs import replace

from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.nvidia.meters import Activity, Reading

LOOK_S = 0.25
LONG_IDLE_S = 600  # a shorter pause is part of many programs' work
_SAMPLES_PER_AGE = 4  # a young job is sampled more often, so that a short one is measured too
_IDLE_ACTIVITY = 0.0005


class _Mean:
    """Over time: a sample stands for the time since the one before."""

    def __init__(self) -> None:
        self._sum = self._seconds = 0.0

    def add(self, value: float, seconds: float) -> None:
        self._sum += value * seconds
        self._seconds += seconds

    @property
    def value(self) -> float | None:
        return round(self._sum / self._seconds, 6) if self._seconds else None


class Tally:
    def __init__(self, run: WatchedRun) -> None:
        self._run, self._sampled_s = run, run.began_s
        self._samples = self._peak_mib = 0
        self._use, self._multiprocessors = _Mean(), _Mean()
        self._pipes: defaultdict[int, _Mean] = defaultdict(_Mean)
        self._engine: str | None = None
        self._pause_s = 0.0
        self._idle_s: float | None = None

    @property
    def is_idle(self) -> bool:
        return self._pause_s >= LONG_IDLE_S

    def is_due(self, now_s: float, interval_s: float) -> bool:
        gap_s = min(interval_s, (self._sampled_s - self._run.began_s) / _SAMPLES_PER_AGE)
        return not 0 <= now_s - self._sampled_s < gap_s  # the clock may have been set back

    def is_new_peak(self, reading: Reading) -> bool:
        return not self._samples or reading.used_mib > self._peak_mib

    def add(self, now_s: float, reading: Reading) -> None:
        seconds = max(0.0, now_s - self._sampled_s)
        self._samples, self._sampled_s = self._samples + 1, now_s
        self._peak_mib = max(self._peak_mib, reading.used_mib)
        if reading.engine is not None:
            self._engine = self._engine or reading.engine
        if reading.use is not None:
            self._use.add(reading.use, seconds)
        is_active = reading.activity is not None and reading.activity.multiprocessors > _IDLE_ACTIVITY
        if reading.activity and is_active:  # or a slow start would make a short job seem slower than a long one
            self._add_work(reading.activity, seconds)
        if is_active or reading.use:
            self._pause_s = 0.0
            self._idle_s = self._idle_s or 0.0
        elif reading.activity or reading.use is not None:
            self._add_pause(seconds)

    def _add_work(self, activity: Activity, seconds: float) -> None:
        self._multiprocessors.add(activity.multiprocessors, seconds)
        for position, fraction in enumerate(activity.pipes):
            self._pipes[position].add(fraction, seconds)

    def _add_pause(self, seconds: float) -> None:
        counted_s = self._pause_s if self.is_idle else 0.0
        self._pause_s += seconds
        self._idle_s = self._idle_s or 0.0
        if self.is_idle:
            self._idle_s += self._pause_s - counted_s

    def record(self, now_s: float, end: RunEnd) -> WatchedRun:
        busiest_pipe = max((pipe.value or 0.0 for pipe in self._pipes.values()), default=0.0)
        return replace(
            self._run,
            ended_s=now_s,
            end=end,
            samples=self._samples,
            peak_mib=self._peak_mib,
            use=self._use.value,
            needs_whole_gpu=self._engine,
            idle_s=self._idle_s,
            sm_activity=self._multiprocessors.value,
            work_rate=round(busiest_pipe * self._run.sm_share, 6) or None,
        )
