"""Records the reports of running jobs and of nodes in the ledger."""

import math

from msgspec.structs import replace

from slurm_miso.daemon.control.results import Event, JobAmendment, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.ledger import JobRecord, Knowledge
from slurm_miso.model.messages import Phase, Report, memory_needed_mib
from slurm_miso.model.snapshot import Rate

_SAME_RATE = 0.01  # a smaller relative change is noise, and would only force a new speed estimate
_NOT_LIMITS = ("JobH", "Dependency", "BeginTime")
LONGEST_RESTART_S = 3600.0  # bounds the time that a job can gain by overstating its restart cost
_REQUEUE_S = 3.0  # from "saved" to the first line of the next run


def record_starts(tick: Tick) -> Results:
    for job in tick.jobs.values():
        if job.state is not State.RUNNING:
            continue
        record = tick.record(job)
        if record.run != job.run and job.place:
            yield Event(
                job, f"{'Resumed' if record.could_save else 'Started'} on {job.place}: {record.why or 'admitted'}"
            )
            yield amend(
                job,
                run=job.run,
                elapsed_s=0,
                earlier_s=record.earlier_s + record.elapsed_s,
                saves_asked_for=0,
                refunded_s=0.0,
                notices_logged=0,
                preempted_s=None,
            )


def record_reports(tick: Tick) -> Results:
    for job in tick.jobs.values():
        record = tick.record(job)
        if job.state is State.RUNNING and (place := job.place):
            report = tick.report(job)
            yield _progress(tick, job, place, record, report)
            if report and len(report.notices) > record.notices_logged:
                yield from _log_notices(job, report, record.notices_logged)
            if report and report.pinned_because not in ("", record.pinned_because):
                yield from _log_pin(job, report)
        if job.reason != "None" or job.state is not State.PENDING:  # "None" lasts until the scheduler's next pass
            limit = "" if job.stopped_by.startswith(_NOT_LIMITS) else job.stopped_by
            if limit != record.limited_by:
                yield amend(job, limited_by=limit)


def record_failed_starts(tick: Tick) -> Results:
    counted = set()
    for node in tick.input.nodes.values():
        for failure in node.failures:
            job = tick.jobs.get(failure.job_id)
            if not job or job.id in counted or not _was_assigned(job, failure.run):
                continue
            if tick.record(job).failed_run != failure.run:
                counted.add(job.id)
                yield amend(job, failed_run=failure.run, failed_starts=tick.record(job).failed_starts + 1)
                yield Event(job, f"The job's slice could not be made on {node.node}: {failure.reason}")


def _log_notices(job: SlurmJob, report: Report, logged: int) -> Results:
    for notice in report.notices[logged:]:
        yield Event(job, f"The job's wrapper reports: {''.join(filter(str.isprintable, notice))}")
    yield amend(job, notices_logged=len(report.notices))


def _log_pin(job: SlurmJob, report: Report) -> Results:
    """Keeps the reason for `explain` after the job has ended, even if no notice has given it."""
    yield amend(job, pinned_because=report.pinned_because)
    if not any(report.pinned_because in notice for notice in report.notices):
        yield Event(job, f"The job will not be resized: {''.join(filter(str.isprintable, report.pinned_because))}")


def _was_assigned(job: SlurmJob, run: int) -> bool:
    return bool(job.ticket.assignment and job.ticket.assignment.run == run)


def _progress(tick: Tick, job: SlurmJob, place: Place, record: JobRecord, report: Report | None) -> JobAmendment:
    model = tick.model_of(place)
    elapsed_s = job.used_s if not report or report.phase in (Phase.RUNNING, Phase.ENDED) else record.elapsed_s
    known, share = record.knowledge, 0.0
    if model:
        share = model.share(place.billed_profile(model))
        known = _updated_knowledge(known, report, model, place, tick.config.measure_s) if report else known
    has_died = bool(report and report.phase is Phase.OUT_OF_MEMORY)
    refuses_restarts = bool(report and report.pinned_because and not report.may_restart)
    return amend(
        job,
        admitted_s=None,
        elapsed_s=elapsed_s,
        served_s=record.served_s + max(0, elapsed_s - record.elapsed_s) * share,
        could_save=record.could_save or bool(report and report.can_save),
        failed_under_mps=record.failed_under_mps or (has_died and place.shared),
        has_refused_restarts=record.has_refused_restarts or refuses_restarts,
        died_run=job.run if has_died else record.died_run,
        knowledge=known,
    )


def _updated_knowledge(before: Knowledge, report: Report, model: GpuModel, place: Place, measure_s: float) -> Knowledge:
    profile = place.slice_profile(model)
    if report.stage != before.stage:
        follows = bool(before.follows or before.stage or before.batches)
        before = Knowledge(
            report.stage, failed_mib=before.failed_mib, follows=follows, fallback_mib=before.fallback_mib
        )
    rates, is_measured = before.rates, report.rate_s >= measure_s
    if is_measured and report.rate and not place.shared:
        rates = _with_rate(rates, Rate(model.name, profile.name, model.share(profile), report.rate))
    needs_mib = before.needs_mib
    if report.peak_mib and (report.peak_is_exact or not place.shared):  # the driver's figure is the whole slice's
        # The job is running on this slice, so it needs no more than the slice has, even with the margin.
        now_mib = min(memory_needed_mib(report.peak_mib, report.peak_is_exact), profile.memory_mib)
        needs_mib = _updated_need_mib(needs_mib, now_mib, model, is_measured)
    if report.phase is Phase.OUT_OF_MEMORY and not place.shared:
        before = _after_running_out(before, profile.memory_mib)
    return replace(
        before,
        batches=report.batches,
        # A program that is starting up has not said yet.
        sees_failed_allocations=report.sees_failed_allocations if report.can_save else before.sees_failed_allocations,
        total=report.total,
        rates=rates,
        needs_mib=needs_mib,
        save_s=before.save_s if report.save_s is None else report.save_s,
        startup_s=before.startup_s if report.startup_s is None else report.startup_s,
        profiled=before.profiled or place.shared,
        largest_mib=before.largest_mib if place.shared else max(before.largest_mib, profile.memory_mib),
    )


def _updated_need_mib(before_mib: int | None, now_mib: int, model: GpuModel, is_measured: bool) -> int | None:
    """An early peak counts only if it raises a known need, or is large."""
    if is_measured or now_mib > (before_mib or math.inf) or now_mib * 2 > model.whole.memory_mib:
        return max(now_mib, before_mib or 0)
    return before_mib


def _after_running_out(known: Knowledge, slice_mib: int) -> Knowledge:
    return replace(
        known,
        failed_mib=max(known.failed_mib, slice_mib),
        # Trying one size after another would repeat the work up to the peak on each of them.
        fallback_mib=max(known.fallback_mib, known.largest_mib),
    )


def _with_rate(rates: tuple[Rate, ...], new: Rate) -> tuple[Rate, ...]:
    for old in rates:
        if (old.model, old.profile) == (new.model, new.profile):
            is_same = math.isclose(old.batches_per_s, new.batches_per_s, rel_tol=_SAME_RATE)
            return rates if is_same else (*(rate for rate in rates if rate is not old), new)
    return (*rates, new)


def restart_cost_s(known: Knowledge, default_s: float) -> float:
    if known.startup_s is None:
        return default_s
    measured_s = min(_REQUEUE_S + known.startup_s + (known.save_s or 0.0), LONGEST_RESTART_S)
    return max(measured_s, default_s) if known.save_s is None else measured_s
