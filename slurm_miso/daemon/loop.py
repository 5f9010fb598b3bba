"""Observe, decide, store, act. The daemon is crash-only: a restart is just another tick."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from slurm_miso.config import Config
from slurm_miso.daemon.control.leases.waiting_leases import EDITS
from slurm_miso.daemon.control.reconcile import Decision, reconcile
from slurm_miso.daemon.control.routing import kinds
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.departures import Departures
from slurm_miso.daemon.metrics import Metrics
from slurm_miso.daemon.publisher import Publisher
from slurm_miso.daemon.settings import Settings
from slurm_miso.daemon.store import LedgerStore
from slurm_miso.daemon.ticket_keeper import TicketKeeper
from slurm_miso.daemon.watch_feed import WatchFeed
from slurm_miso.errors import EditRefused, LockBusy, MisoError
from slurm_miso.model.actions import (
    Action,
    GiveBack,
    LeaseAction,
    Preempt,
    Requeue,
    SendInstruction,
    ShutGate,
    SubmitLease,
    Update,
)
from slurm_miso.model.cluster import Cluster, State
from slurm_miso.model.controls import Controls
from slurm_miso.model.history import Peak
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import NodeReport
from slurm_miso.model.one_gpu_job import OneGpuQueue
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.slurm import Slurm
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.lock import locked

_BUSY_TICK_S = 0.2
_REPEAT_WARNING_S = 300
_SPOOL_STALL_S = 30
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # a tick creates many acyclic objects, which the default would scan too often
K = TypeVar("K")
T = TypeVar("T")
log = logging.getLogger(__name__)


@contextmanager
def sole_instance(config: Config) -> Iterator[None]:
    """Holds the locks that keep a second daemon from running, and creates the daemon's directories."""
    state_dir, spool = Path(config.state_dir), Spool(Path(config.spool))
    with ExitStack() as stack:
        try:
            state_dir.mkdir(mode=0o755, parents=True, exist_ok=True)
            stack.enter_context(locked(state_dir / "daemon.lock", wait_s=0))
            spool.create()
            with spool.as_service():  # a backup controller has a state directory of its own
                stack.enter_context(locked(spool.root / "daemon.lock", wait_s=0))
        except LockBusy as error:
            raise MisoError(f"a daemon is already running with the spool {spool.root}. Only one may run.") from error
        except OSError as error:
            raise MisoError(f"cannot write {error.filename}: {error.strerror}. Run the daemon as SlurmUser.") from error
        yield


class Daemon:
    def __init__(self, settings: Settings, slurm: Slurm) -> None:
        self._settings, self._slurm, config = settings, slurm, settings.config
        self.metrics, self.must_reload = Metrics(), threading.Event()
        self._controls: Controls | None = None
        self._reload_error, self._has_just_stalled = "", False
        self._spool = Spool(Path(config.spool))
        self._store = LedgerStore(Path(config.state_dir) / "ledger.sqlite")
        self._ledger = self._store.load()
        self._publisher, self._departures = Publisher(config, self._spool), Departures(slurm, self._ledger)
        self._tickets = TicketKeeper(self._spool)
        self._watched = WatchFeed(self._spool, self._warn)
        self._nodes: dict[str, NodeReport] = {}
        self._edit_results: dict[str, str] = {}
        self._lease_refusals: dict[str, str] = {}
        self._spool_failed_s = float("-inf")
        self._warned_s: dict[str, float] = {}
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)

    @property
    def _config(self) -> Config:
        return self._settings.config

    def run(self, tick: Callable[[], Decision], stopping: threading.Event) -> None:
        while not stopping.is_set():
            busy = False
            try:
                busy = tick().busy
            except MisoError as error:
                self.metrics.failed_ticks.inc()
                self._warn(f"tick failed: {error}")
            except Exception:  # the daemon's one broad catch
                self.metrics.failed_ticks.inc()
                log.exception("tick failed")
            stopping.wait(min(self._config.tick_s, _BUSY_TICK_S) if busy else self._config.tick_s)

    def dry_tick(self) -> Decision:
        """Changes nothing, in Slurm, the spool or the ledger."""
        self._tickets = TicketKeeper(self._spool)  # another daemon may be writing the copies
        decision = self._decide(self._observe(), self._store.load())
        for action in decision.actions:
            log.info("would: %s", action)
        if decision.refusal:
            self._warn(decision.refusal)
        if not decision.actions:
            log.info("would do nothing")
        return decision

    def tick(self) -> Decision:
        observed = self._observe()
        decision = self._decide(observed, self._ledger)
        self._store.save(decision.ledger)
        self._watched.acknowledge()
        before, self._ledger = self._ledger, decision.ledger
        self._edit_results, self._lease_refusals = {}, {}
        try:
            self._tickets.keep(observed.cluster.jobs)
        except OSError as error:
            self._warn(f"cannot copy a ticket to the spool: {error.strerror}")
        for action in decision.actions:
            try:
                self._apply(action)
                log.info("%s", action)
            except (MisoError, OSError) as error:
                self._warn(f"{action}: not done: {error}")
        try:
            problems = self._publisher.publish(observed, decision, self._reload_error)
            for job_id, since, uid, event in self._departures.events(observed.cluster.jobs, observed.cluster.now_s):
                self._publisher.log_event(job_id, since, uid, event)
        except OSError as error:
            self._spool_failed_s = time.monotonic()
            problems = [f"cannot publish to {error.filename or self._config.spool}: {error.strerror}"]
        except MisoError as error:
            problems = [f"cannot note how jobs ended: {error}"]
        for problem in problems:
            self._warn(problem)
        self.metrics.watchers = self._watched.heartbeats_s
        self.metrics.note(observed, before, decision, self._config)
        return decision

    def _decide(self, observed: TickInput, ledger: Ledger) -> Decision:
        return reconcile(observed, ledger, self._config, self._settings.policy, self._settings.router)

    def _read_controls(self) -> Controls:
        """Reads the operator's controls, and reloads if asked.

        An unreadable file fails the tick, because a GPU may have been drained.
        """
        before, self._controls = self._controls, self._spool.read_controls()
        if self.must_reload.is_set() or (before and before.reloads != self._controls.reloads):
            self.must_reload.clear()
            try:
                self._settings, self._reload_error = self._settings.reloaded(), ""
                self._publisher = Publisher(self._config, self._spool)
                log.info("reloaded the configuration, with the policy %s", self._config.policy)
            except MisoError as error:
                self._reload_error = f"the last good configuration stays in force: {error}"
                log.error("%s", self._reload_error)
        return self._controls

    def _observe(self) -> TickInput:
        cluster = self._slurm.cluster(self._tickets.restore)
        # After the jobs, or one that was submitted just after a drain could be admitted to the drained GPU.
        controls = self._read_controls()
        # After the pool has been taken out of the configuration, its last leases must still be ended.
        pool = self._slurm.pool(self._config) if self._config.pool or self._ledger.leases else PoolListing()
        final_peaks = self._final_peaks(cluster)
        known_users = kinds.users_with_evidence(self._ledger.history)
        one_gpu = self._one_gpu_queue(cluster, known_users)
        began_s = time.monotonic()
        running = {job.id: job.uid for job in cluster.jobs if job.state is State.RUNNING}
        instructed = (
            job_id for job_id, record in self._ledger.jobs.items() if record.instruction and job_id in running
        )
        with self._spool.as_service():
            self._spool.look_for_new_job_dirs()
            self._nodes = self._read_each(self._config.managed.nodes, self._read_node)
            observed = TickInput(
                cluster,
                nodes=self._nodes,
                edit_results=self._edit_results,
                pool=pool,
                lease_refusals=self._lease_refusals,
                reports=self._read_each(running, lambda job_id: self._spool.read_report(running[job_id], job_id)),
                instructions=self._read_each(instructed, lambda it: self._spool.read_instruction(running[it], it)),
                controls=controls,
                final_peaks=final_peaks,
                one_gpu=one_gpu,
                watched_runs=self._watched.new_runs(self._config, cluster, knows_nothing=not known_users),
                watched_nodes=self._watched.watched_nodes(cluster.now_s),
                forgotten=self._read_each({it.uid for it in self._ledger.history.values()}, self._spool.read_forgotten),
            )
        if time.monotonic() > began_s + _SPOOL_STALL_S and not self._has_just_stalled:
            self._has_just_stalled = True  # a spool that is always this slow must not stop every tick
            raise MisoError(f"the spool did not answer for over {_SPOOL_STALL_S} s, so Slurm's state is read again")
        self._has_just_stalled = False
        return observed

    def _one_gpu_queue(self, cluster: Cluster, users: set[int]) -> OneGpuQueue:
        """While the spool cannot be written, nodes cannot report their slices, so these jobs are left to Slurm."""
        is_spool_broken = time.monotonic() < self._spool_failed_s + _SPOOL_STALL_S
        if not (self._config.routes and users) or is_spool_broken or cluster.drift.stops_jobs:
            return OneGpuQueue()
        return self._slurm.one_gpu_queue(self._config, cluster, users)

    def _final_peaks(self, cluster: Cluster) -> dict[str, tuple[Peak, ...]]:
        """A cancelled job says nothing either way, so it is left out."""
        commands = {job_id: record.command for job_id, record in self._ledger.jobs.items() if record.command}
        gone = commands.keys() - {job.id for job in cluster.jobs}
        states = {job_id: ending.state for job_id, ending in self._slurm.endings(gone).items()} if gone else {}
        failed = (job_id for job_id, state in states.items() if state == "FAILED")
        completed = (job_id for job_id, state in states.items() if state == "COMPLETED")
        peaks = self._read_each(completed, lambda job_id: self._spool.read_peaks(commands[job_id].uid, job_id))
        return dict.fromkeys(failed, ()) | peaks

    def _read_node(self, node: str) -> NodeReport | None:
        """An I/O error leaves the last report in force. Without one, the node's moves would be called off."""
        try:
            return self._spool.read_node(node)
        except MisoError as error:
            if node not in self._nodes or not isinstance(error.__cause__, OSError):
                raise
            self._warn(f"using the last report of {node}: {error}")
            return self._nodes[node]

    def _read_each(self, names: Iterable[K], read: Callable[[K], T | None]) -> dict[K, T]:
        found = {}
        for name in names:
            try:
                if (message := read(name)) is not None:
                    found[name] = message
            except MisoError as error:
                self._warn(f"ignored: {error}")
        return found

    def _apply(self, action: Action) -> None:
        match action:
            case ShutGate():
                self._slurm.shut_gate()
            case Update():
                self._update(action)
            case GiveBack():
                self._slurm.give_back(action.job)
            case Requeue():
                self._slurm.requeue(action.job)
            case SendInstruction():
                job = action.job
                self._spool.write_instruction(job.uid, job.id, action.instruction, in_public=action.in_public)
            case Preempt(only_warns=True):
                self._slurm.warn(action.job)
            case Preempt():
                self._slurm.preempt(action.job)
            case _:
                self._change_lease(action)

    def _change_lease(self, action: LeaseAction) -> None:
        try:
            self._slurm.change_lease(action, self._config)
        except EditRefused as error:
            self._lease_refusals[action.scope.digest if isinstance(action, SubmitLease) else EDITS] = str(error)
            raise

    def _update(self, update: Update) -> None:
        try:
            self._tickets.prepare(update)
        except OSError as error:
            self._spool_failed_s = time.monotonic()
            if update.job.is_only_offered:
                raise
            self._warn(f"cannot copy a ticket to the spool, so it stays in AdminComment: {error.strerror}")
            update = replace(update, in_comment=True)
        try:
            self._slurm.update(update)
        except EditRefused as error:
            self._edit_results[update.job.id] = str(error)
            raise
        self._edit_results.setdefault(update.job.id, "")

    def _warn(self, text: str) -> None:
        """Repeats a warning only every few minutes, so that a lasting fault does not flood the log."""
        now_s = time.monotonic()
        if now_s > self._warned_s.get(text, float("-inf")) + _REPEAT_WARNING_S:
            self._warned_s = {old: at_s for old, at_s in self._warned_s.items() if at_s > now_s - _REPEAT_WARNING_S}
            self._warned_s[text] = now_s
            log.warning("%s", text)
