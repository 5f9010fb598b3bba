"""The service that watches a node's jobs. It only reads from the driver and from Slurm."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import LockBusy, MisoError
from slurm_miso.model.job_kind import Submission
from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node import job_environment
from slurm_miso.node.routed.script_tests import ScriptTests
from slurm_miso.node.watch import jobs
from slurm_miso.node.watch.devices import Devices, NotYet
from slurm_miso.node.watch.endings import Endings
from slurm_miso.node.watch.followed import RETRY_S, Followed
from slurm_miso.node.watch.jobs import LocalJob, NodeFacts
from slurm_miso.node.watch.metrics import WatchMetrics
from slurm_miso.node.watch.recorder import Recorder
from slurm_miso.node.watch.steps import Steps
from slurm_miso.node.watch.tally import LOOK_S, Tally
from slurm_miso.nvidia.meters import Reading
from slurm_miso.slurm.leases import lease_uids
from slurm_miso.slurm.shell import Shell
from slurm_miso.slurm.submissions import read_submission
from slurm_miso.spool.files import replace_file
from slurm_miso.spool.lock import locked

_REPEAT_WARNING_S = 300
_NODE_FACTS_S = 600
_SUBMISSION_S = 60
_LATE_S = 30  # a job that is first sampled later than this has not been watched from its start
log = logging.getLogger(__name__)


class Watcher:
    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node, self._node_dir = config, node, config.node_dir_of(node)
        self._shell = Shell()
        self.metrics = WatchMetrics()
        self._devices = Devices(config, node, self._noting_errors, self.metrics.driver_s.inc)
        self._endings, self._recorder, self._script_tests = Endings(self._shell), Recorder(config, node), ScriptTests()
        self._directory: Path | None = None
        self._steps: Steps | None = None
        self._node_facts: tuple[float, NodeFacts] | None = None
        self._submissions: dict[str, tuple[float, Submission | None]] = {}
        self._followed: dict[str, Followed] = {}
        self._has_looked = False
        self._gauged_s = 0.0
        self._warned_s: dict[str, float] = {}

    def run(self, stopping: threading.Event) -> None:
        with self._sole_instance():
            log.info("watching the jobs of %s", self._node)
            if self._config.watch_metrics_address:
                with self._noting_errors():
                    self.metrics.serve(self._config.watch_metrics_address)
            while not stopping.is_set():
                with self._noting_errors():
                    self.look(time.time())
                stopping.wait(LOOK_S if self._directory else RETRY_S)
            self._stop(time.time())

    def _stop(self, now_s: float) -> None:
        with self._noting_errors():
            self._endings.ask_slurm(now_s)
        for run in self._endings.take_all():
            self._recorder.add(run)
        for followed in self._followed.values():
            if unfinished := self._record_of(followed, now_s, RunEnd.UNKNOWN):
                self._recorder.add(replace(unfinished, is_partial=True))
        self._recorder.write(now_s, list)
        if self._steps:
            self._steps.close()

    def look(self, now_s: float) -> None:
        self._follow_jobs(now_s)
        for followed in self._followed.values():
            if not (followed.job or followed.is_ignored) and now_s >= followed.retry_s:
                with self._noting_errors():
                    self._describe(followed, now_s)
        with self._noting_errors():
            self._sample(now_s)
        for followed in self._followed.values():
            if followed.job and not followed.is_ignored and now_s >= followed.script_retry_s:
                with self._noting_errors():
                    self._read_script(followed, followed.job, now_s)
        self._record(now_s)
        self.metrics.note_look()

    def _follow_jobs(self, now_s: float) -> None:
        if not self._directory:
            self._directory = jobs.slurmd_directory(self._shell, self._node)
        present = jobs.running_ids(self._directory, self._node)
        for raw_id in self._followed.keys() - present:
            self._close(self._followed.pop(raw_id), now_s, RunEnd.UNKNOWN)
        for raw_id in present - self._followed.keys():
            self._followed[raw_id] = Followed(raw_id, now_s, was_running=not self._has_looked)
        if not self._has_looked:
            with self._noting_errors():
                self._steps = Steps(self._directory, self._node)
        if self._steps:
            self._steps.note_jobs(present, {it.raw_id for it in self._followed.values() if it.is_ignored})
        self._has_looked = True

    def _describe(self, followed: Followed, now_s: float) -> None:
        followed.retry_s = followed.next_try_s(now_s)
        if not self._node_facts or abs(now_s - self._node_facts[0]) > _NODE_FACTS_S:
            self._node_facts = now_s, jobs.read_node(self._shell, self._node)
        job = jobs.describe(self._shell, self._node_facts[1], followed.raw_id, followed.began_s)
        is_lease = job is not None and job.facts.name == LEASE_NAME and job.facts.uid in lease_uids(self._config)
        followed.job, followed.is_ignored, followed.retry_s = job, not job or is_lease, 0.0

    def _read_script(self, followed: Followed, job: LocalJob, now_s: float) -> None:
        followed.script_retry_s = followed.next_try_s(now_s)
        submission = self._submission_of(job.facts.job_id, now_s) if job.facts.is_batch else None
        followed.script_retry_s = float("inf")
        if submission:
            followed.kind, followed.starts_a_notebook = submission.kind, jobs.starts_a_notebook(submission.script)
            followed.script_test = self._script_tests.begin(submission, job.facts.uid, followed.raw_id)

    def _submission_of(self, job_id: str, now_s: float) -> Submission | None:
        """The tasks of an array share one reading for a while."""
        self._submissions = {key: it for key, it in self._submissions.items() if abs(now_s - it[0]) < _SUBMISSION_S}
        array = job_id.partition("_")[0]
        if array not in self._submissions:
            self._submissions[array] = now_s, read_submission(self._shell, job_id)
        return self._submissions[array][1]

    def _sample(self, now_s: float) -> None:
        """All jobs are sampled when one is due, since opening the driver costs more than reading it."""
        wanted = [it for it in self._followed.values() if it.job and not it.is_ignored and now_s >= it.retry_s]
        if not wanted:
            self._devices.release()
        is_due = any(not it.tally or it.tally.is_due(now_s, self._config.watch_s) for it in wanted)
        if not is_due or self._devices.is_resting:
            return
        try:
            with self._devices.turn():
                self._find_devices(wanted, now_s)
                readings = self._devices.read([it.device for it in wanted if it.device])
        except LockBusy:
            return
        except MisoError:
            for followed in wanted:
                followed.retry_s = followed.next_try_s(now_s)
            raise
        # A job that has left meanwhile may have passed its device on.
        present = jobs.running_ids(self._directory, self._node) if self._directory else set()
        for followed in wanted:
            if followed.device in readings and followed.raw_id in present:
                self._add(followed, readings[followed.device], now_s)

    def _find_devices(self, wanted: list[Followed], now_s: float) -> None:
        for followed in wanted:
            if followed.job and not followed.device:
                with self._noting_errors():
                    self._find_device(followed, followed.job, now_s)
                if not self._devices.has_time:
                    return

    def _find_device(self, followed: Followed, job: LocalJob, now_s: float) -> None:
        followed.retry_s = followed.next_try_s(now_s)
        is_late = now_s > followed.began_s + _LATE_S
        if not job.gpu_position:
            followed.variables = job_environment.read(self._node_dir, followed.raw_id)
        try:
            device = self._devices.find(job, followed.variables)
        except NotYet:
            followed.retry_s = followed.retry_s if is_late else 0.0
            return
        followed.device, followed.is_ignored, followed.retry_s = device, not device, 0.0
        if device:
            run = replace(
                jobs.with_slice(job.facts, followed.variables),
                gpu=device.product_name,
                memory_mib=device.total_mib,
                supports_mig=device.supports_mig,
                is_partial=followed.was_running or is_late,
            )
            followed.tally = Tally(run)

    def _add(self, followed: Followed, reading: Reading | None, now_s: float) -> None:
        if not (reading and followed.tally):
            followed.retry_s = followed.next_try_s(now_s)
            return
        is_new_peak = followed.tally.is_new_peak(reading)
        followed.tally.add(now_s, reading)
        if is_new_peak and followed.variables.get("SLURM_MISO_SHRUNK"):  # the job's exit hook compares it to the slice
            replace_file(self._node_dir / f"{followed.raw_id}.peak", b"%d\n" % reading.used_mib, mode=0o644)

    def _record(self, now_s: float) -> None:
        exits = self._close_exited(now_s)
        with self._noting_errors():
            self._endings.ask_slurm(now_s)
        ended = self._endings.take_settled(now_s)
        for run in ended:
            self._recorder.add(run)
            self.metrics.note_ended(run)
        if ended or abs(now_s - self._gauged_s) >= self._config.watch_s:
            self._gauged_s = now_s
            self.metrics.note_running(self._running(now_s))
        self._recorder.write(now_s, lambda: [run for run, _ in self._running(now_s)])
        for path in exits:
            if not self._endings.is_holding(path.stem):
                path.unlink(missing_ok=True)

    def _close_exited(self, now_s: float) -> list[Path]:
        """A routed job's hook says in JOB.exit how its script ended, and waits for that file to be removed.

        So the daemon has the record before it sees that the job has gone.
        """
        exits = [self._node_dir / f"{it.raw_id}.exit" for it in self._followed.values() if it.job]
        exits = [path for path in exits if path.exists()]
        for path in exits:
            followed = self._followed[path.stem]
            with suppress(OSError, ValueError):
                if followed.job and not (followed.tally or followed.is_ignored):  # other jobs' hooks held the lock
                    variables = job_environment.read(self._node_dir, followed.raw_id)
                    followed.tally = Tally(jobs.with_slice(followed.job.facts, variables))
                self._close(followed, now_s, RunEnd(path.read_text().strip()))
        return exits

    def _close(self, followed: Followed, now_s: float, end: RunEnd) -> None:
        if run := self._record_of(followed, now_s, end):
            self._endings.add(run, followed.script_test)
        followed.tally, followed.is_ignored = None, True

    def _running(self, now_s: float) -> Iterator[tuple[WatchedRun, Tally]]:
        for followed in self._followed.values():
            if followed.tally and (run := self._record_of(followed, now_s, RunEnd.RUNNING)):
                yield run, followed.tally

    def _record_of(self, followed: Followed, now_s: float, end: RunEnd) -> WatchedRun | None:
        has_seen_all_steps = self._steps and not followed.was_running
        named_a_gpu = self._steps.named_a_gpu(followed.raw_id) if self._steps else None
        return followed.record(now_s, end, named_a_gpu if named_a_gpu or has_seen_all_steps else None)

    @contextmanager
    def _sole_instance(self) -> Iterator[None]:
        self._node_dir.mkdir(mode=0o711, parents=True, exist_ok=True)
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
            self.metrics.errors.inc()
            now_s = time.monotonic()
            self._warned_s = {text: at_s for text, at_s in self._warned_s.items() if at_s > now_s - _REPEAT_WARNING_S}
            if str(error) not in self._warned_s:
                self._warned_s[str(error)] = now_s
                log.warning("%s", error)
