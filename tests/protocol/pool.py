"""Models of Slurm's whole GPUs and leases, and of a node's hooks for a lease."""

import math
from dataclasses import dataclass, replace
from itertools import count

from msgspec.structs import replace as replace_struct

from slurm_miso.model.actions import CancelLease, EditLease, RenewLease, ReturnLease, SubmitLease
from slurm_miso.model.cluster import State
from slurm_miso.model.lease import LeaseReport, LeaseState
from slurm_miso.model.pool_listing import GpuJob, Lease, LeaseStage, PoolListing
from tests.protocol.site import NODE, Site, promise

IDLE_S = 120


@dataclass
class HeldLease:
    record: Lease
    gpu: int | None = None
    has_had_prolog: bool = False
    is_recalled: bool = False
    idle_since_s: float = math.inf
    renewed_s: float = 0.0

    def edit(self, **facts):
        self.record = replace(self.record, **facts)


@dataclass
class WholeJob:
    record: GpuJob
    work_s: float
    gpus: tuple[int, ...] = ()


class PoolSite(Site):
    def __init__(self, gpus):
        self.leases, self.whole_jobs, self.lease_reports, self.in_mig_mode = {}, {}, {}, set()
        self._ids, self.best_priority = count(100), 0
        super().__init__(gpus)

    def _taken(self):
        return {it.gpu for it in self.leases.values()} | {gpu for it in self.whole_jobs.values() for gpu in it.gpus}

    def cluster(self):
        used = sum(it.record.stage is LeaseStage.RUNNING for it in self.leases.values())
        used += sum(len(it.gpus) for it in self.whole_jobs.values())
        return replace(super().cluster(), nodes={"n": replace(NODE, gpus=self.gpus, used_gpus=used)})

    def listing(self):
        return PoolListing(*(tuple(it.record for it in jobs.values()) for jobs in (self.leases, self.whole_jobs)))

    def look_at_node(self):
        report = super().look_at_node()
        return replace_struct(
            report, gpus=tuple(replace_struct(it, lease=self.lease_reports.get(it.index)) for it in report.gpus)
        )

    def submit_whole_job(self, gpus, priority, work_s):
        name = str(next(self._ids))
        facts = {"priority": priority, "submitted_s": int(self.now_s), "limit_s": 60, "partitions": ("p",)}
        self.whole_jobs[name] = WholeJob(GpuJob(name, gpus, **facts), work_s)

    def call(self, action, *, dies_before_the_edit=False):
        if isinstance(action, SubmitLease):
            name, priority = str(next(self._ids)), 99 if dies_before_the_edit else action.priority
            terms = action.scope.digest, "", priority, int(self.now_s), None, _whole_minutes(action.limit_s)
            self.leases[name] = HeldLease(
                Lease(name, LeaseStage.WAITING, *terms, partitions=("p",), is_deferred=dies_before_the_edit)
            )
            return
        if not (lease := self.leases.get(action.lease_id)) or lease.record.stage is LeaseStage.ENDING:
            return
        match action:
            case EditLease():
                if action.priority:
                    lease.edit(priority=action.priority, is_deferred=False)
                if action.limit_s:
                    lease.edit(limit_s=_whole_minutes(action.limit_s))
            case CancelLease() if lease.gpu is None:
                del self.leases[action.lease_id]
            case CancelLease() if not action.only_if_waiting:
                lease.edit(stage=LeaseStage.ENDING)
            case RenewLease():
                lease.renewed_s = self.now_s
            case ReturnLease():
                promise(not self._jobs_on(lease.gpu) or self.has_had_faults, "P10: a GPU was given back under a job")
                lease.is_recalled = lease.has_had_prolog

    def _jobs_on(self, gpu):
        tickets = ((job, job.true_ticket) for job in self.jobs.values() if job.true_ticket and not job.record.waiting)
        places = (
            ticket.place_in(job.record.run) for job, ticket in tickets if job.record.state is not State.COMPLETING
        )
        return [place for place in places if place and place.gpu == gpu]

    def _has_our_slices(self, gpu):
        return any(place.gpu == gpu for place in self.slices)

    def update(self, update):
        if update.node:
            report = self.lease_reports.get(update.ticket.assignment.place.gpu)
            lease = self.leases.get(report.job_id) if report and report.state is LeaseState.READY else None
            is_ours = lease and lease.record.stage is LeaseStage.RUNNING and not lease.is_recalled
            promise(is_ours or self.has_had_faults, f"P10: job {update.job.id} was admitted to a GPU with no lease")
        super().update(update)

    def cut(self, place, state, job_id=None, run=None):
        report = self.lease_reports.get(place.gpu)
        is_stuck_again = job_id and state != "ready"
        return bool(is_stuck_again or (report and report.state is LeaseState.READY)) and super().cut(
            place, state, job_id, run
        )

    def start_next(self):
        """Slurm's main scheduler: strictly by priority, and then by age."""
        waiting = [it for it in self.leases.values() if it.gpu is None and not it.record.is_deferred]
        waiting += [it for it in self.whole_jobs.values() if not it.gpus]
        first = min(waiting, key=lambda it: (-it.record.priority, int(it.record.id)), default=None)
        free = sorted(set(range(self.gpus)) - self._taken())
        if isinstance(first, HeldLease) and free:
            self._check_rank()
            first.gpu = free[0]
            first.edit(stage=LeaseStage.RUNNING, node="n", start_s=int(self.now_s))
        elif isinstance(first, WholeJob) and len(free) >= first.record.gpus_per_node:
            first.gpus = tuple(free[: first.record.gpus_per_node])
            for gpu in first.gpus:
                promise(gpu not in self.in_mig_mode, f"P9: job {first.record.id} got a GPU in MIG mode")
            ends_s = int(self.now_s) + first.record.limit_s
            first.record = replace(first.record, is_running=True, nodes=("n",), ends_s=ends_s)

    def _check_rank(self):
        for other in (it.record for it in self.whole_jobs.values() if not it.gpus):
            promise(
                other.priority <= self.best_priority,
                f"P11: a lease went ahead of job {other.id}, which outranks every MIG job",
            )

    def run_whole_jobs(self, seconds):
        for job in [it for it in self.whole_jobs.values() if it.gpus]:
            job.work_s -= seconds
            if job.work_s <= 0:
                del self.whole_jobs[job.record.id]

    def lease_prolog(self, lease, *, mode_fails):
        lease.has_had_prolog = True
        state = LeaseState.UNUSABLE if mode_fails else LeaseState.READY
        self.lease_reports[lease.gpu] = LeaseReport(lease.record.id, state)
        self.in_mig_mode |= set() if mode_fails else {lease.gpu}

    def hold(self, lease):
        """The lease's script."""
        if self.now_s > lease.record.until_s:
            promise(not self._jobs_on(lease.gpu) or self.has_had_faults, "P10: a lease ran out under a job")
            self.end_lease(lease)
        elif self._has_our_slices(lease.gpu):
            lease.idle_since_s = math.inf
        else:
            lease.idle_since_s = min(lease.idle_since_s, self.now_s)
            has_idled = self.now_s > lease.idle_since_s + IDLE_S
            promise(not has_idled or self.has_had_faults, "P10: a lease outlived its use, with the daemon running")
            if (has_idled and self.now_s > lease.renewed_s + IDLE_S) or lease.is_recalled:
                self.end_lease(lease)

    def end_lease(self, lease, *, was_preempted=False):
        self.admissions_are_sure &= not self.has_had_faults
        lease.edit(stage=LeaseStage.ENDING, was_preempted=was_preempted)

    def lease_epilog(self, lease, *, mode_fails):
        gpu = lease.gpu
        if self._has_our_slices(gpu) or (mode_fails and gpu in self.in_mig_mode):
            state = LeaseState.RETURNING if self._has_our_slices(gpu) else LeaseState.STUCK
            self.lease_reports[gpu] = LeaseReport(lease.record.id, state)
        else:
            self.in_mig_mode.discard(gpu)
            self.lease_reports.pop(gpu, None)
            del self.leases[lease.record.id]

    def reboot(self):
        self.admissions_are_sure = False
        self.leases = {name: it for name, it in self.leases.items() if it.gpu is None}
        self.lease_reports, self.in_mig_mode = {}, set()


def _whole_minutes(seconds):
    return None if math.isinf(seconds) else 60 * max(1, math.ceil(seconds / 60))
