"""The Slurm back end that runs squeue, sinfo and scontrol."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace

from slurm_miso.config import Config
from slurm_miso.errors import EditRefused, MisoError
from slurm_miso.model.actions import EditLease, LeaseAction, SubmitLease, Update
from slurm_miso.model.cluster import LICENCE, Cluster, SlurmJob, State
from slurm_miso.model.endings import Ending
from slurm_miso.model.one_gpu_job import OLDEST_SLURM, OneGpuQueue
from slurm_miso.model.pool_listing import PoolListing
from slurm_miso.model.precedence import Precedence
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.reservation import Reservation
from slurm_miso.model.ticket import without_ticket, write_ticket
from slurm_miso.slurm import listings, own_request
from slurm_miso.slurm.accounting import Accounting, enforces_limits
from slurm_miso.slurm.age import with_restored_age
from slurm_miso.slurm.drift import DriftReader
from slurm_miso.slurm.endings import recent_endings
from slurm_miso.slurm.gpu_defaults import GpuDefaults
from slurm_miso.slurm.gpu_requests import GpuRequests
from slurm_miso.slurm.job_memo import JobMemo
from slurm_miso.slurm.leases import LeaseCommands
from slurm_miso.slurm.node_notes import read_node_notes
from slurm_miso.slurm.one_gpu_jobs import OneGpuJobs
from slurm_miso.slurm.precedence import PrecedenceReader, preempts_by_qos
from slurm_miso.slurm.shell import UNKNOWN_JOB, Shell

GATE = "slurm-miso"
_SETTINGS_KEPT_S = 10
# An edit also fails when the controller is away or busy, and when the job has just started or ended.
# These are whole messages, ours and Slurm's, since a site's own refusal may have any single word in it.
_NOT_A_REFUSAL = re.compile(
    r"^\w+ (gave no answer in|is not on the PATH|stopped\.)"
    r"|Unable to contact slurm controller|Socket timed out on send/recv|Zero Bytes were transmitted or received"
    r"|Communication (connection|shutdown) failure|Message (send|receive) failure|Unexpected missing socket error"
    r"|Connection (refused|reset by peer|timed out)|Transport endpoint is not connected|Unable to connect to database"
    r"|Resource temporarily unavailable|Slurm temporarily unable to accept job|RPC rate limit exceeded"
    r"|Slurm backup controller in standby mode|Controller is in standby mode|Unable to create job record"
    rf"|Job can not be altered now|Job update not available right now|{UNKNOWN_JOB}"
    r"|Job has already finished|Job/step already completing or completed"
    r"|Job is no longer pending execution|Job is not pending nor running"
)
Restore = Callable[[Sequence[SlurmJob]], Sequence[SlurmJob]]  # finds the tickets that are not in AdminComment


class SlurmCommands:
    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        self.shell = Shell(environment)
        self._run = self.shell.run
        self._accounting = Accounting(self.shell)
        self._gpu_defaults = GpuDefaults(self.shell)
        self._gpu_requests = GpuRequests(self.shell)
        self._precedence = PrecedenceReader(self.shell)
        self._memo, self._drift = JobMemo(), DriftReader()
        self.one_gpu_jobs = OneGpuJobs(self.shell, self._accounting)
        self._leases = LeaseCommands(self.shell)
        self._settings: Mapping[str, str] = {}
        self._settings_read_s = float("-inf")

    def __str__(self) -> str:
        return "Slurm's commands"

    def cluster(self, restore: Restore = tuple) -> Cluster:
        now_s, settings = time.time(), self.settings()
        rows, limits = self._rows_to_plan(with_holders=enforces_limits(settings))
        precedence, listed_jobs = self._ranked_jobs(settings, rows, limits)
        jobs = restore(listed_jobs)
        reservations = self._reservations()
        listed = self._run("sinfo", "--noheader", "--all", "--Node", "-O", listings.format_of(listings.NODE_FIELDS))
        nodes, max_time_s = listings.parse_nodes(listed, reservations)
        if not listings.counts_memory(settings):
            jobs = [replace(job, ram_mib=0) for job in jobs]
        appends = settings.get("JobFileAppend", "").lower() in ("1", "yes")
        aged = with_restored_age(jobs, settings, now_s)
        cluster = Cluster(now_s, aged, nodes, max_time_s, _gate_until_s(reservations), appends)
        delay_s, may_rebill = listings.requeue_delay_s(settings), not listings.forbids_shrinking(settings)
        cluster = replace(cluster, requeue_delay_s=delay_s, may_rebill=may_rebill, precedence=precedence)
        cluster = replace(cluster, reservations=tuple(reservations), free_licences=self._free_licences(jobs))
        plain_running = listings.plain_running_of(rows if precedence.preempts_by else ())
        without_gpus = self._gpu_requests.left_out_of(listings.waiting_without_gres(rows))
        cluster = replace(cluster, cpu_requests=listings.cpu_requests_of(without_gpus), plain_running=plain_running)
        cluster = replace(cluster, gpu_defaults=self._gpu_defaults.read(settings), privacy=Privacy.of(settings))
        cluster = replace(cluster, withdraws_starts_without_prolog=listings.withdraws_starts_without_prolog(settings))
        has_licence = cluster.gate_until_s is not None or LICENCE in self._read_licences()
        cluster = replace(cluster, drift=self._drift.read(settings, has_licence=has_licence))
        if cluster.drift.lacks_gate:
            self._settings_read_s = float("-inf")  # so that a repair is seen at once
        return self._accounting.with_limits(cluster, settings)

    def settings(self) -> Mapping[str, str]:
        if time.monotonic() > self._settings_read_s + _SETTINGS_KEPT_S:
            self._settings = listings.parse_settings(self._run("scontrol", "show", "config"))
            self._settings_read_s = time.monotonic()
        return self._settings

    def has_heard_from_all_nodes(self) -> bool:
        """Whether every node has registered since slurmctld started."""
        return "SlurmdStartTime=None" not in self._run("scontrol", "show", "nodes")

    def runs_on(self, node: str) -> set[tuple[str, int]]:
        runs = set()
        for job in (job for job in self.jobs() if not job.waiting):
            if not job.ticket_in_comment:  # keeping a slice must not depend on the spool, so it may be on any node
                runs |= {(job.id, job.run), (job.id, job.run - (job.state is State.COMPLETING))}
            elif (assignment := job.ticket.assignment) and assignment.place.node == node:
                runs.add((job.id, assignment.run))
        return runs

    def jobs(self, restore: Restore = tuple) -> list[SlurmJob]:
        return list(restore(self._listed_jobs()))

    def _listed_jobs(self) -> list[SlurmJob]:
        return listings.jobs_of(self._squeue())

    def update(self, update: Update) -> None:
        job = update.job
        mig = _mig_gres(update.mig_type, update.compute or 0)
        licences = (*job.own_licences, LICENCE) if update.gated else job.own_licences
        fields = {
            "AdminComment": _comment_after(update),
            "Licenses": None if update.gated is None else ",".join(licences),
            "ReqNodeList": update.node,
            "Gres": update.compute and ",".join([mig, *job.other_gres]),
            "TimeLimit": update.limit_s and update.limit_s // 60,
            "Nice": update.nice,
            "StartTime": "now" if update.start_now else None,
        }
        edits = {name: str(value) for name, value in fields.items() if value is not None}
        if update.held is not None:
            self._set_hold(job, edits["AdminComment"], held=update.held)
        elif job.is_only_offered:
            self._replace_with_slice(job, edits)
        elif edits:
            changes_type = update.compute and update.mig_type != job.mig_type
            with _noting_refusal():
                (self._edit_with_new_type if changes_type else self._edit)(job, edits)
        if update.rebill_on:
            # The node is named twice, because Slurm 24.11 ignores a list that is identical to the job's own.
            nodes = f"NodeList={update.rebill_on},{update.rebill_on}"
            with tempfile.TemporaryDirectory() as directory:  # scontrol leaves two scripts where it runs
                self._run("scontrol", "update", f"JobId={job.id}", nodes, cwd=directory)

    def _set_hold(self, job: SlurmJob, comment: str, *, held: bool) -> None:
        """The ticket in `comment` says that the hold is ours, so it is marked for as long as the job is held."""
        if held:
            self._run("scontrol", "update", f"JobId={job.id}", "Priority=0", f"AdminComment={comment}")
        else:
            self._run("scontrol", "release", job.id)
            self._run("scontrol", "update", f"JobId={job.id}", f"AdminComment={comment}")

    def _replace_with_slice(self, job: SlurmJob, edits: Mapping[str, str]) -> None:
        assert job.ticket.own
        edits = {name: value for name, value in edits.items() if name != "Licenses"}  # it was never at the gate
        try:
            with _noting_refusal():
                is_done = own_request.replace_with_slice(self.shell, job.id, job.ticket.own, edits, job.ticket.nodelist)
        except EditRefused:
            self.one_gpu_jobs.note_refusal(job)
            raise
        if not is_done:
            self.one_gpu_jobs.note_change(job)
            raise MisoError("the job has started or changed since it was seen")

    def one_gpu_queue(self, config: Config, cluster: Cluster, users: Collection[int]) -> OneGpuQueue:
        if listings.release(self.settings()) < OLDEST_SLURM:
            return OneGpuQueue()
        return self.one_gpu_jobs.queue(config, cluster, self.settings(), users)

    def give_back(self, job: SlurmJob) -> None:
        own_request.give_back(self.shell, job.id, job.ticket)

    def requeue(self, job: SlurmJob) -> None:
        for now in listings.jobs_of(self._squeue(f"--jobs={job.id}")):
            # A routed job needs no gate, since its epilog gives it its own request back.
            if (now.id, now.state, now.run) == (job.id, State.RUNNING, job.run) and (now.gated or job.ticket.own):
                self._run("scontrol", "requeue", job.id)

    def preempt(self, job: SlurmJob) -> None:
        if job.preempt_mode == "requeue" and job.batch and job.requeue:
            self.requeue(job)
        else:
            self._run("scancel", "--quiet", "--state=RUNNING", job.id)

    def endings(self, job_ids: Collection[str]) -> Mapping[str, Ending]:
        return recent_endings(self.shell, job_ids)

    def warn(self, job: SlurmJob) -> None:
        self._run("scancel", "--quiet", "--signal=TERM", job.id)

    def node_notes(self) -> Mapping[str, tuple[str, ...]]:
        if Privacy.of(self.settings()).hidden & {"nodes", "partitions"}:
            with suppress(MisoError):  # Slurm answers only its operators
                return read_node_notes(self.shell, self._reservations())
            return {}
        return read_node_notes(self.shell, self._reservations())

    def pool(self, config: Config) -> PoolListing:
        return self._leases.read(config, self.settings())

    def change_lease(self, action: LeaseAction, config: Config) -> None:
        # scancel fails without a word if the lease has just ended.
        with _noting_refusal() if isinstance(action, SubmitLease | EditLease) else nullcontext():
            self._leases.apply(action, config, self.settings())

    def hold(self, job_ids: Iterable[str]) -> None:
        """Places an administrator's hold, which the jobs' owners cannot release."""
        if listed := ",".join(job_ids):
            self._run("scontrol", "hold", listed)

    def gate_until_s(self) -> int | None:
        return _gate_until_s(self._reservations())

    def shut_gate(self) -> None:
        name = f"ReservationName={GATE}"
        if self.gate_until_s() is not None:
            self._run("scontrol", "update", name, "EndTime=now+365days")
            return
        self.remove_gate()
        terms = "StartTime=now", "Duration=infinite", "Users=root", f"Licenses={LICENCE}:1", "Flags=license_only"
        self._run("scontrol", "create", "reservation", name, *terms)

    def remove_gate(self) -> None:
        if any(reservation.name == GATE for reservation in self._reservations()):
            self._run("scontrol", "delete", f"ReservationName={GATE}")

    def reconfigure(self) -> None:
        self._run("scontrol", "reconfigure")

    def _ranked_jobs(
        self, settings: Mapping[str, str], rows: Sequence[listings.Row], limits: Sequence[Sequence[str]]
    ) -> tuple[Precedence, list[SlurmJob]]:
        """The partitions are read only now and then, and again as soon as a job names a new one."""
        precedence = self._precedence.read(settings)
        if not precedence.partitions.keys() >= {
            it for names in {row["Partition"] for row in rows} for it in names.split(",")
        }:
            precedence = self._precedence.read(settings, anew=True)
        return precedence, self._memo.jobs_of(rows, limits, precedence)

    def _rows_to_plan(self, *, with_holders: bool) -> tuple[list[listings.Row], list[list[str]]]:
        """Includes the fields that only the planner needs: exclusivity, deadlines, holders, and a second listing
        of excluded nodes and array limits.
        """
        limits = self._run("squeue", "--noheader", "--all", "--states=pending", f"--format={listings.LIMIT_FORMAT}")
        extra = listings.exclusivity_field(self.settings()), *listings.HOLDER_FIELDS * with_holders
        extra += ("QOS",) * (preempts_by_qos(self.settings()) and not with_holders)
        fields = extra + listings.TIME_FIELDS + listings.JOB_FIELDS
        return self._memo.rows_of(self._listing(fields), fields), [
            line.split(listings.SEPARATOR) for line in limits.splitlines()
        ]

    def _free_licences(self, jobs: Iterable[SlurmJob]) -> Mapping[str, int]:
        is_needed = any(job.own_licences and job.waiting for job in jobs)
        return self._read_licences() if is_needed else {}

    def _read_licences(self) -> Mapping[str, int]:
        return listings.parse_free_licences(self._run("scontrol", "--oneliner", "show", "licenses"))

    def _edit(self, job: SlurmJob, edits: Mapping[str, str]) -> None:
        self._run("scontrol", "update", f"JobId={job.id}", *(f"{name}={value}" for name, value in edits.items()))

    def _edit_with_new_type(self, job: SlurmJob, edits: Mapping[str, str]) -> None:
        """Slurm 22.05 adds a GRES of another type to those that the job has, so they are cleared while it is gated."""
        # If the daemon dies before the second edit, only this ticket shows that the job is ours, and its other GRES.
        ticket = f"AdminComment={write_ticket(replace(job.ticket, cleared_gres=job.other_gres), job.comment)}"
        self._run("scontrol", "update", f"JobId={job.id}", "TresPerNode=", ticket)
        try:
            self._edit(job, {"AdminComment": job.comment, **edits})
        except MisoError:
            self._edit(job, {"Gres": ",".join([_mig_gres(job.mig_type, job.compute), *job.other_gres])})
            raise

    def _reservations(self) -> list[Reservation]:
        return listings.parse_reservations(self._run("scontrol", "--oneliner", "show", "reservation"))

    def _squeue(self, *filters: str) -> Iterable[listings.Row]:
        return listings.rows_of(self._listing(listings.JOB_FIELDS, *filters), listings.JOB_FIELDS)

    def _listing(self, fields: Sequence[str], *filters: str) -> str:
        options = "--noheader", "--all", "--array", "--noconvert", f"--Format={listings.format_of(fields)}"
        return self._run("squeue", *options, *filters)


@contextmanager
def _noting_refusal() -> Iterator[None]:
    try:
        yield
    except MisoError as error:
        if _NOT_A_REFUSAL.search(str(error)):
            raise
        raise EditRefused(re.sub(r"^\w+ failed: (sbatch: error: )?| for job \S+$", "", str(error))) from error


def _comment_after(update: Update) -> str | None:
    """None leaves AdminComment as it is."""
    if not update.ticket:
        return None
    if update.in_comment:
        return write_ticket(update.ticket, update.job.comment)
    return without_ticket(update.job.comment) if update.job.ticket_in_comment else None


def _mig_gres(mig_type: str, count: int) -> str:
    return f"mig:{mig_type}:{count}" if mig_type else f"mig:{count}"


def _gate_until_s(reservations: Iterable[Reservation]) -> int | None:
    return next((it.end_s for it in reservations if it.name == GATE and it.active and it.holds_licence), None)
