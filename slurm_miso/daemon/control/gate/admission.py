"""Admits a job to a place, by removing the gate's licence from it."""

from collections.abc import Set
from dataclasses import replace

from msgspec import structs

from slurm_miso.daemon.control.gate import head_start, skipped_prologs
from slurm_miso.daemon.control.planning import gpu_memory
from slurm_miso.daemon.control.planning.view import RoutedSizes
from slurm_miso.daemon.control.results import Results, amend
from slurm_miso.daemon.control.slurm_rules import timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ActionPhase, Update
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import Place
from slurm_miso.model.ticket import LOG_OPENED_BY_US, Assignment

_REQUEUE_DELAY_SLACK_S = 5


def stopped_by(tick: Tick, job: SlurmJob) -> str:
    """Slurm's own reason for keeping the job pending.

    The delay after a requeue does not count, as admission lifts it.
    """
    if job.stopped_by not in ("", "BeginTime"):
        return job.stopped_by
    if job.eligible_s is not None and job.eligible_s > tick.now_s + 1 and not _delayed_by_requeue(tick, job):
        return "BeginTime"
    return tick.record(job).limited_by


def _delayed_by_requeue(tick: Tick, job: SlurmJob) -> bool:
    longest_s = tick.input.cluster.requeue_delay_s + _REQUEUE_DELAY_SLACK_S
    return job.run > 0 and job.eligible_s is not None and job.eligible_s - job.submitted_s <= longest_s


def may_start(tick: Tick, job: SlurmJob, node: str, starting_on: Set[str]) -> bool:
    """Slurm revokes the credential of a run that starts in the clock second in which the previous run was killed.

    `starting_on` has the nodes to which this tick has admitted jobs so far.
    """
    if job.run == 0:
        return True
    return int(tick.now_s) > job.submitted_s and not skipped_prologs.is_too_soon(tick, job, node, starting_on)


def why_size(job: SlurmJob, routed_sizes: RoutedSizes, otherwise: str) -> str:
    if routed := routed_sizes.get(job.id):
        return f"the job asked for one GPU; {routed.reason}"
    if job.ticket.asked_for_whole_gpu:
        return "the job asked for one GPU"
    return "the job named this size of static MIG" if job.ticket.routed else otherwise


def admit(tick: Tick, job: SlurmJob, place: Place, reason: str, waits_because: str = "") -> Results:
    """With `waits_because`, the admission is a claim: the job cannot start yet."""
    model = tick.model_of(place)
    if not model:
        return
    allowed = timing.budget_in(tick, job, place)
    nice = head_start.nice_for(tick, job, place, is_claim=bool(waits_because))
    ticket = replace(
        job.ticket,
        assignment=Assignment(job.run, place),
        budget=allowed,
        own_nice=job.ticket.own_nice if nice is None else own_nice(job),
        below_request=gpu_memory.is_below_request(tick, job, model, place),
        note=tick.input.for_owner(job, waits_because) or place.profile,
        claims=bool(waits_because),
    )
    if ticket.own:
        ticket = replace(ticket, own=structs.replace(ticket.own, replaced_s=int(tick.now_s)))
    if ticket.log == LOG_OPENED_BY_US and tick.input.cluster.logs_append:
        ticket = replace(ticket, log="append")  # the site has chosen that for every job
    yield Update(
        job,
        f"{'queue for' if waits_because else 'admit to'} {place}",
        waits_because or reason,
        ticket=ticket,
        gated=False,
        node=place.node,
        compute=place.billed_profile(model).compute,
        mig_type=tick.input.cluster.nodes[place.node].mig_type(place.gpu),
        limit_s=allowed.limit_s if allowed and allowed.limit_s != job.limit_s else None,
        nice=nice,
        start_now=_delayed_by_requeue(tick, job),
        in_comment=bool(waits_because) or _keeps_ticket_in_comment(tick, job),
        phase=ActionPhase.CLAIMS if waits_because else ActionPhase.JOBS,
    )
    yield amend(job, admitted_s=tick.now_s, why=reason)


def own_nice(job: SlurmJob) -> int:
    return job.nice if job.ticket.own_nice is None else job.ticket.own_nice


def _keeps_ticket_in_comment(tick: Tick, job: SlurmJob) -> bool:
    """Usually the admission takes our text out, because a short job may end before the next tick.

    The job then starts only if its node can read the spool. So the prolog takes the text out instead if the job would
    not survive a failed start, or may just have had one.
    """
    was_moved = tick.record(job).was_told_to_go(job.run - 1)
    may_rely_on_spool = job.batch and job.requeue and (job.run == 0 or was_moved)
    return job.is_only_offered or not may_rely_on_spool


def regate(job: SlurmJob, what: str, why: str, phase: ActionPhase = ActionPhase.JOBS) -> Update:
    nice = job.ticket.own_nice
    ticket = None if nice is None else replace(job.ticket, own_nice=None)
    return Update(job, what, why, ticket=ticket, gated=True, nice=nice, in_comment=job.ticket_in_comment, phase=phase)
