"""Copies out of the spool's private files what Slurm would let each user know (P16)."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from msgspec.structs import replace

from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus
from slurm_miso.model.messages import GpuReport, NodeReport
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.ticket import Ticket
from slurm_miso.model.views import HIDDEN_NODE, JobView, PublicView
from slurm_miso.spool.layout import Spool

_OWNERS_REASON = "its wrapper has found a reason, which only the job's owner is told"


class ViewPublisher:
    """A file is written only when it has changed."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._public: PublicView | None = None
        self._nodes: dict[str, NodeReport] | None = None
        self._of_user: dict[int, dict[str, JobView]] = {}

    def publish(self, observed: TickInput, decision: Decision, status: DaemonStatus) -> None:
        privacy, of_user = observed.cluster.privacy, _jobs_by_user(observed, status)
        public = PublicView(
            _public_status(status, privacy),
            Controls(observed.controls.paused, {} if privacy.hides_nodes else observed.controls.drained),
            {} if privacy.hides_jobs else _public_jobs(of_user, decision, privacy),
        )
        with self._spool.as_service():
            self._publish_nodes({name: _public_node(it, privacy) for name, it in observed.nodes.items()})
            self._publish_own_jobs(of_user)
            if public != self._public:
                self._spool.views.write_public(public)
                self._public = public

    def _publish_nodes(self, nodes: dict[str, NodeReport]) -> None:
        if self._nodes is None or self._nodes.keys() - nodes.keys():
            self._spool.views.remove_nodes_but(set(nodes))
        for name, report in nodes.items():
            if report != (self._nodes or {}).get(name):
                self._spool.views.write_node(report)
        self._nodes = nodes

    def _publish_own_jobs(self, of_user: Mapping[int, dict[str, JobView]]) -> None:
        published = {}
        for uid in of_user.keys() | self._of_user.keys():
            with suppress(OSError):  # the user has no directory yet, or has closed it
                if of_user.get(uid) != self._of_user.get(uid):
                    self._spool.views.write_jobs(uid, of_user.get(uid, {}))
                if uid in of_user:
                    published[uid] = of_user[uid]
        self._of_user = published


def _jobs_by_user(observed: TickInput, status: DaemonStatus) -> dict[int, dict[str, JobView]]:
    waiting_leases = {it.for_job: it.lease_id for it in status.leases}
    of_user: defaultdict[int, dict[str, JobView]] = defaultdict(dict)
    for job in observed.cluster.jobs:
        of_user[job.uid][job.id] = JobView(
            observed.for_owner(job, status.reasons.get(job.id, "")),
            status.start_estimates_s.get(job.id),
            None if job.ticket_in_comment else _shown_ticket(job),
            waiting_leases.get(job.id, ""),
        )
    return of_user


def _shown_ticket(job: SlurmJob) -> Ticket:
    """Only what `status` and `explain` need. The rest is derived from the job's script and its earlier runs."""
    ticket = job.ticket
    return Ticket(
        request=ticket.request,
        since=ticket.since,
        assignment=ticket.assignment,
        rebuilt=ticket.rebuilt,
        claims=ticket.claims,
        routed=ticket.routed,
    )


def _public_jobs(
    of_user: Mapping[int, Mapping[str, JobView]], decision: Decision, privacy: Privacy
) -> dict[str, JobView]:
    """A wrapper's reason for a pin can name what is in the job's script or its environment, which Slurm never shows."""
    jobs = {job_id: view for views in of_user.values() for job_id, view in views.items()}
    for job_id, record in decision.ledger.jobs.items():
        if record.pinned_because and (view := jobs.get(job_id)):
            jobs[job_id] = replace(view, reason=view.reason.replace(record.pinned_because, _OWNERS_REASON))
    if privacy.hidden:
        return {job_id: replace(view, reason=privacy.censored(view.reason)) for job_id, view in jobs.items()}
    return jobs


def _public_status(status: DaemonStatus, privacy: Privacy) -> DaemonStatus:
    """The operator's warnings can name anything, so they are shown only where Slurm hides nothing."""
    leases = tuple(replace(it, reason=privacy.censored(it.reason), for_job="") for it in status.leases)
    status = replace(status, reasons={}, start_estimates_s={}, leases=leases)
    if privacy.hidden:
        status = replace(status, notices=(), problems=(), reload_error="")
    if privacy.hides_jobs:  # these would give away when other users' jobs wait, and for how long they may run
        status = replace(status, leases=tuple(replace(it, until_s=None) for it in leases if it.gpu is not None))
    return replace(status, leases=(), resting=()) if privacy.hides_nodes else status


def _public_node(report: NodeReport, privacy: Privacy) -> NodeReport:
    if privacy.hides_nodes:  # the models are configuration, which anyone can read
        return NodeReport(
            report.node, 0, tuple(GpuReport(it.index, it.model, problem=HIDDEN_NODE) for it in report.gpus)
        )
    if privacy.hides_jobs:
        return NodeReport(report.node, 0, tuple(_without_jobs(it, privacy) for it in report.gpus), hooks=report.hooks)
    return report


def _without_jobs(gpu: GpuReport, privacy: Privacy) -> GpuReport:
    slices = tuple(replace(it, job_id=None, run=None, sharers=(), note="") for it in gpu.slices)
    lease = replace(gpu.lease, note=privacy.censored(gpu.lease.note)) if gpu.lease else None
    return replace(gpu, slices=slices, lease=lease)
