"""A watcher's Prometheus metrics. They name no user and no job. docs/operating.md lists them."""

import time
from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, start_http_server

from slurm_miso.errors import MisoError
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node.watch.tally import Tally

_PREFIX = "slurm_miso_watch"
_LABELS = [(device, sort) for device in ("gpu", "slice") for sort in ("batch", "interactive")]


class WatchMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._jobs = self._gauge("jobs", "Jobs that are being watched.", "device", "sort")
        self._idle_jobs = self._gauge("idle_jobs", "Jobs that have computed nothing for 10 minutes.", "device", "sort")
        self._memory = self._gauge("memory_bytes", "The GPU memory that the jobs hold.", "device", "sort")
        self._peak = self._gauge("peak_memory_bytes", "The sum of the jobs' peaks of GPU memory.", "device", "sort")
        self._held_s = self._counter("held_seconds", "Time for which ended jobs held a device.", "device", "sort")
        self._idle_s = self._counter("idle_seconds", "The part of it in pauses of 10 minutes.", "device", "sort")
        self._runs = self._counter("runs", "Runs that have been recorded.", "end")
        self.errors = self._counter("errors", "Failures to read the driver or Slurm, or to write the spool.")
        self.driver_s = self._counter("driver_seconds", "Time spent in calls of the driver.")
        self._last_look = self._gauge("last_look_timestamp_seconds", "When the watcher last finished a pass.")
        for labels in _LABELS:  # a rate needs the counter's first zero
            self._held_s.labels(*labels)
            self._idle_s.labels(*labels)
        for end in set(RunEnd) - {RunEnd.RUNNING}:
            self._runs.labels(end)

    def _gauge(self, name: str, text: str, *labels: str) -> Gauge:
        return Gauge(f"{_PREFIX}_{name}", text, labels, registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", text, labels, registry=self.registry)

    def serve(self, address: str) -> None:
        host, _, port = address.rpartition(":")
        try:
            start_http_server(int(port), host.strip("[]"), self.registry)
        except OSError as error:
            raise MisoError(f"no metrics: cannot listen on {address}: {error.strerror}.") from error

    def note_running(self, running: Iterable[tuple[WatchedRun, Tally]]) -> None:
        groups: dict[tuple[str, str], list[tuple[WatchedRun, Tally]]] = {labels: [] for labels in _LABELS}
        for run, tally in running:
            groups[_labels_of(run)].append((run, tally))
        for labels, group in groups.items():
            self._jobs.labels(*labels).set(len(group))
            self._idle_jobs.labels(*labels).set(sum(tally.is_idle for _, tally in group))
            self._memory.labels(*labels).set(sum(run.memory_mib for run, _ in group) << 20)
            self._peak.labels(*labels).set(sum(run.peak_mib for run, _ in group) << 20)

    def note_ended(self, run: WatchedRun) -> None:
        self._runs.labels(run.end).inc()
        self._held_s.labels(*_labels_of(run)).inc(run.elapsed_s)
        self._idle_s.labels(*_labels_of(run)).inc(run.idle_s or 0.0)

    def note_look(self) -> None:
        self._last_look.set(time.time())


def _labels_of(run: WatchedRun) -> tuple[str, str]:
    return "slice" if run.profile else "gpu", "interactive" if run.is_interactive else "batch"
