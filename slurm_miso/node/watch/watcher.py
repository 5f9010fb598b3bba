"""The service that watches a node's jobs. It only reads from the driver and from Slurm."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from slurm_miso.config import Config
from slurm_miso.errors import LockBusy, MisoError
from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node.lock import locked
from slurm_miso.node.watch import jobs
from slurm_miso.node.watch.devices import Devices, NotYet
from slurm_miso.node.watch.jobs import LocalJob
from slurm_miso.node.watch.recorder import Recorder
from slurm_miso.node.watch.tally import LOOK_S, Tally
from slurm_miso.nvidia import driver
from slurm_miso.slurm.leases import lease_user
from slurm_miso.slurm.shell import Shell

_RETRY_S = 5
_LONGEST_RETRY_S = 300
_REPEAT_WARNING_S = 300
_LATE_S = 30  # a job that is first sampled later than this has not been watched from its start
log = logging.getLogger(__name__)


@dataclass
class _Followed:
    """A job that has a step on the node."""

    began_s: float
    was_running: bool  # when the watcher started
    job: LocalJob | None = None
    tally: Tally | None = None
    is_ignored: bool = False
    retry_s: float = 0.0

    def put_off(self, now_s: float) -> None:
        self.retry_s = now_s + min(max(_RETRY_S, now_s - self.began_s), _LONGEST_RETRY_S)


class Watcher:
    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node, self._node_dir = config, node, config.node_dir_of(node)
        self._shell, self._devices, self._recorder = Shell(), Devices(config, node), Recorder(config, node)
        self._directory: Path | None = None
        self._followed: dict[str, _Followed] = {}
        self._has_looked = False
        self._warned_s: dict[str, float] = {}

    def run(self, stopping: threading.Event) -> None:
        with self._sole_instance():
            log.info("watching the jobs of %s", self._node)
            while not stopping.is_set():
                with self._noting_errors():
                    self.look(time.time())
                stopping.wait(LOOK_S if self._directory else _RETRY_S)
            for raw_id in list(self._followed):
                self._close(self._followed.pop(raw_id), time.time(), RunEnd.UNKNOWN)
            self._recorder.write(time.time(), list)

    def look(self, now_s: float) -> None:
        self._directory = self._directory or jobs.slurmd_directory(self._shell, self._node)
        present = jobs.running_ids(self._directory, self._node)
        for raw_id in self._followed.keys() - present:
            self._close(self._followed.pop(raw_id), now_s, RunEnd.UNKNOWN)
        for raw_id in present - self._followed.keys():
            self._followed[raw_id] = _Followed(now_s, was_running=not self._has_looked)
        self._has_looked = True
        for raw_id, followed in self._followed.items():
            if not (followed.job or followed.is_ignored) and now_s >= followed.retry_s:
                with self._noting_errors():
                    self._describe(raw_id, followed, now_s)
        with self._noting_errors():
            self._sample(now_s)
        exits = self._close_exited(now_s)
        self._recorder.write(now_s, lambda: self._running(now_s))
        for path in exits:
            path.unlink(missing_ok=True)

    def _describe(self, raw_id: str, followed: _Followed, now_s: float) -> None:
        followed.put_off(now_s)
        job = jobs.describe(self._shell, raw_id)
        is_lease = job is not None and job.name == LEASE_NAME and job.uid == lease_user(self._config).pw_uid
        followed.job, followed.is_ignored, followed.retry_s = job, not job or is_lease, 0.0

    def _sample(self, now_s: float) -> None:
        """All jobs are sampled when one is due, since opening the driver costs more than reading it."""
        wanted = [it for it in self._followed.values() if it.job and not it.is_ignored and now_s >= it.retry_s]
        if not wanted:
            self._devices.release()
        if all(it.tally and not it.tally.is_due(now_s, self._config.watch_s) for it in wanted):
            return
        for followed in wanted:
            followed.put_off(now_s)
        try:
            with self._devices.session():
                for followed in wanted:
                    with self._noting_errors():
                        self._sample_one(followed, now_s)
        except LockBusy:
            for followed in wanted:
                followed.retry_s = 0.0

    def _sample_one(self, followed: _Followed, now_s: float) -> None:
        if followed.job and not followed.tally:
            is_late = now_s > followed.began_s + _LATE_S
            try:
                tally = self._devices.tally_for(
                    followed.job, followed.began_s, is_partial=followed.was_running or is_late
                )
            except NotYet:
                followed.retry_s = followed.retry_s if is_late else 0.0
                return
            followed.tally, followed.is_ignored = tally, not tally
        if followed.tally:
            followed.tally.add(now_s, driver.reading(followed.tally.uuid))
        followed.retry_s = 0.0

    def _close_exited(self, now_s: float) -> list[Path]:
        """A routed job's hook says in JOB.exit how its script ended, and waits for that file to be removed.

        So the daemon has the record before it sees that the job has gone.
        """
        exits = [self._node_dir / f"{it.job.raw_id}.exit" for it in self._followed.values() if it.job]
        exits = [path for path in exits if path.exists()]
        for path in exits:
            followed = self._followed[path.stem]
            with suppress(OSError, ValueError):
                if followed.job and not (followed.tally or followed.is_ignored):  # other jobs' hooks held the lock
                    followed.tally = self._devices.unsampled_tally(followed.job, followed.began_s)
                self._close(followed, now_s, RunEnd(path.read_text().strip()))
        return exits

    def _close(self, followed: _Followed, now_s: float, end: RunEnd) -> None:
        if followed.tally:
            self._recorder.add(followed.tally.record(now_s, end))
        followed.tally, followed.is_ignored = None, True

    def _running(self, now_s: float) -> list[WatchedRun]:
        return [it.tally.record(now_s, RunEnd.RUNNING) for it in self._followed.values() if it.tally]

    @contextmanager
    def _sole_instance(self) -> Iterator[None]:
        self._node_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:  # a hook holds the lock for a moment, to see whether a watcher runs
                stack.enter_context(locked(self._node_dir / "watch.lock", wait_s=1))
            except LockBusy as error:
                raise MisoError(f"{self._node} is already being watched. Only one watcher may run.") from error
            yield

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (MisoError, OSError) as error:
            now_s = time.monotonic()
            self._warned_s = {text: at_s for text, at_s in self._warned_s.items() if at_s > now_s - _REPEAT_WARNING_S}
            if str(error) not in self._warned_s:
                self._warned_s[str(error)] = now_s
                log.warning("%s", error)
