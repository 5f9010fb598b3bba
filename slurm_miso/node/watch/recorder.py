"""Writes a watcher's records to the spool, and keeps them while the spool cannot be reached."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.watched import NodeWatch, WatchedRun
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns

HEARTBEAT_S = 60
_RETRY_S = 5
_UNWRITTEN_KEPT = 10_000
_RECENT_KEPT = 64
log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node = config, node
        self._store = WatchedRuns(Spool(Path(config.spool)))
        self._unwritten: deque[WatchedRun] = deque(maxlen=_UNWRITTEN_KEPT)
        self._recent: deque[WatchedRun] | None = None
        self._written_s = self._failed_s = float("-inf")

    def add(self, run: WatchedRun) -> None:
        self._unwritten.append(run)

    def write(self, now_s: float, running: Callable[[], Sequence[WatchedRun]]) -> None:
        """Does nothing unless a run has ended or a heartbeat is due."""
        is_heartbeat = abs(now_s - self._written_s) >= HEARTBEAT_S
        if not (self._unwritten or is_heartbeat) or abs(now_s - self._failed_s) < _RETRY_S:
            return
        self._failed_s = now_s
        if self._recent is None:
            self._recent = deque(self._recent_before(), maxlen=_RECENT_KEPT)
        self._written_s = float("-inf")
        while self._unwritten:
            self._store.append(self._unwritten[0])
            run = self._unwritten.popleft()
            if run.routed_kind or run.job_kind.digest:
                self._recent.append(run)
            try:
                self._store.copy_to_owner(run)
            except (MisoError, OSError) as error:  # a user can break their own folder, which must not affect others
                log.warning("user %s gets no copy of the record of job %s: %s", run.uid, run.job_id, error)
        self._store.write_latest(self._node, NodeWatch(now_s, tuple(running()), tuple(self._recent)))
        if is_heartbeat:
            self._store.drop_days(self._node, now_s - self._config.history_s)
        self._written_s, self._failed_s = now_s, float("-inf")

    def _recent_before(self) -> tuple[WatchedRun, ...]:
        try:
            latest = self._store.read_latest(self._node)
        except MisoError:
            return ()
        return latest.ended if latest else ()
