"""Writes the files that others read: the daemon's status, event logs, histories, and the submit plugin's sizes."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.slurm_rules import start_estimates
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.submit_rules import RoutingRules, publish_gpu_defaults, publish_next_starts
from slurm_miso.daemon.view_publisher import ViewPublisher
from slurm_miso.model.daemon_status import DaemonStatus, Event, EventLog
from slurm_miso.model.history import History, HistoryEntry
from slurm_miso.model.messages import MISSING_HOOKS, HookState, NodeReport, SliceState
from slurm_miso.spool.files import BadMessage, replace_file
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.sweeper import Sweeper

_EVENTS_KEPT = 200
_SWEEP_S = 60
_HEARTBEAT_S = 5
_ESTIMATE_INTERVAL_FACTOR = 50  # so that estimates take only a small part of the daemon's time


class Publisher:
    def __init__(self, config: Config, spool: Spool) -> None:
        self._config, self._spool = config, spool
        self._status = DaemonStatus(0.0, "", {})
        self._sweeper, self._swept_s = Sweeper(spool), 0.0
        self._estimates_stale_s = float("-inf")
        self._routing = RoutingRules(config, spool)
        self._views = ViewPublisher(spool)
        self._uncopied: dict[int, set[str]] = {}  # the jobs with event logs, of each user who has no directory yet
        self._history: dict[int, list[HistoryEntry]] = {}

    def publish(self, observed: TickInput, decision: Decision, reload_error: str) -> list[str]:
        """Returns the problems that belong in the daemon's log."""
        now_s = observed.cluster.now_s
        publish_gpu_defaults(self._config, observed.cluster.gpu_defaults)
        self._routing.publish(observed.cluster)
        publish_sizes(self._config, observed.nodes.values())
        if not self._spool.views.exist():
            self._give_owners_their_event_logs(observed)
        for job, text in decision.events:
            self.log_event(job.id, job.ticket.since, job.uid, Event(now_s, observed.for_owner(job, text)))
        problems = [*_problems(self._config, observed), *self._publish_history(decision.ledger.history)]
        problems += (it.text for it in decision.problems)
        notices = tuple(filter(None, (reload_error, *(it.text for it in decision.problems))))
        daemon_status = DaemonStatus(
            self._status.written_s,
            self._config.policy,
            decision.reasons,
            notices,
            observed.controls.reloads,
            reload_error,
            decision.problems,
            decision.leases,
            self._start_estimates_s(decision),
            tuple(decision.ledger.resting),
        )
        if daemon_status != self._status or now_s > daemon_status.written_s + _HEARTBEAT_S:
            self._status = replace(daemon_status, written_s=now_s)
            self._spool.write_daemon_status(self._status)
        self._copy_late_event_logs()
        self._views.publish(observed, decision, self._status)
        if now_s > self._swept_s + _SWEEP_S:
            self._swept_s = now_s
            self._sweeper.sweep(
                {name for job in observed.cluster.jobs for name in (job.id, job.array or job.id)},
                event_logs_before_s=now_s - self._config.keep_s,
            )
        return problems

    def _start_estimates_s(self, decision: Decision) -> Mapping[str, float]:
        began_s = time.monotonic()
        if not decision.snapshot or began_s < self._estimates_stale_s:
            return self._status.start_estimates_s
        found = start_estimates.estimate(self._config, decision.snapshot, decision.leases)
        publish_next_starts(self._config, decision.snapshot)
        self._estimates_stale_s = began_s + _ESTIMATE_INTERVAL_FACTOR * (time.monotonic() - began_s)
        return found

    def _publish_history(self, history: History) -> Iterator[str]:
        """A user can make their own directory unwritable, which must not affect other users."""
        of_user: dict[int, list[HistoryEntry]] = {uid: [] for uid in self._history}
        for entry in history.values():
            of_user.setdefault(entry.uid, []).append(entry)
        unpublished = set()
        for uid, entries in of_user.items():
            try:
                if entries != self._history.get(uid):
                    self._spool.write_history(uid, entries)
            except FileNotFoundError:
                unpublished.add(uid)  # until a node has made the user's directory
            except OSError as error:
                yield f"cannot publish the history of user {uid}: {error.strerror}"
        self._history = {uid: entries for uid, entries in of_user.items() if entries and uid not in unpublished}

    def log_event(self, job_id: str, since: int, uid: int | None, event: Event) -> None:
        event_log = None
        with suppress(BadMessage):
            event_log = self._spool.read_event_log(job_id)
        if not (event_log and event_log.since == since):
            event_log = EventLog(since)
        events = (*event_log.events, event)[-_EVENTS_KEPT:]
        with self._spool.as_service():
            if uid is not None and not self._spool.views.has_directory(uid):
                self._uncopied.setdefault(uid, set()).add(job_id)
        self._spool.write_event_log(job_id, EventLog(since, events, event_log.uid if uid is None else uid))

    def _copy_late_event_logs(self) -> None:
        """A user's first job is seen to start before its prolog has made that user's directory."""
        with self._spool.as_service():
            for uid in list(filter(self._spool.views.has_directory, self._uncopied)):
                for job_id in self._uncopied.pop(uid):
                    with suppress(BadMessage):
                        if event_log := self._spool.read_event_log(job_id):
                            self._spool.write_event_log(job_id, event_log)

    def _give_owners_their_event_logs(self, observed: TickInput) -> None:
        """Once, for the logs of an earlier release. A ticket's copy tells whose an ended job was."""
        queued = {job.id: job for job in observed.cluster.jobs}
        for job_id in self._spool.event_log_names():
            with suppress(BadMessage):
                event_log, job = self._spool.read_event_log(job_id), queued.get(job_id)
                if not event_log or (job and job.ticket.since != event_log.since):
                    continue
                if known := job or self._spool.read_ticket_copy(job_id):
                    self._spool.write_event_log(job_id, replace(event_log, uid=known.uid))


def publish_sizes(config: Config, nodes: Iterable[NodeReport]) -> None:
    """Lists the slice sizes for the submit plugin. No size is removed while a managed GPU is unreported or unusable."""
    models = {(node.node, gpu.index): gpu.model for node in nodes for gpu in node.gpus}
    managed = [models.get(gpu_id) for gpu_id in config.managed]
    sizes = {f"{p.name} {p.compute} {p.memory_mib}" for model in set(managed) if model for p in model.profiles}
    if any(model and model.is_estimate for model in managed):
        sizes.add("estimated")  # so the plugin rejects no profile by its name alone
    before = set(config.sizes_path.read_text().splitlines()) if config.sizes_path.exists() else set()
    after = sizes if all(managed) else sizes | before
    if after != before:
        replace_file(config.sizes_path, "".join(f"{line}\n" for line in sorted(after)).encode())


def _problems(config: Config, observed: TickInput) -> Iterator[str]:
    for node in config.managed.nodes:
        if node not in observed.cluster.nodes:
            yield f"the configuration lists {node}, which sinfo does not show. A cloud node may need PrivateData=cloud"
        elif node not in observed.nodes:
            yield f"{node} has not reported its GPUs. Run this on the node: slurm-miso node sync"
    for report in observed.nodes.values():
        if report.hooks is HookState.MISSING:
            yield f"{report.node}: {MISSING_HOOKS}"
        for gpu in report.gpus:
            if gpu.problem:
                yield f"{report.node}: {gpu.problem}"
            for found in gpu.slices:
                if found.state is SliceState.STUCK:
                    yield f"{report.node}: the slice of job {found.job_id} is stuck: {found.note}"
