"""Takes what running jobs and nodes report into the ledger."""

import math
from dataclasses import replace

from slurm_miso.control.tick import Tick, gpu_key
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.ledger import JobRecord, Knowledge
from slurm_miso.model.messages import Phase, Report, memory_needed_mib
from slurm_miso.model.snapshot import Rate

_SAME_RATE = 0.01  # a smaller change is noise, and not worth a new belief
_SEEN_WITHOUT_A_REASON = ("JobH", "Dependency", "BeginTime")
_REQUEUE_S = 3.0  # from "saved" to the first line of the next run


def learn(tick: Tick) -> None:
    for job in tick.jobs.values():
        if job.state is State.RUNNING and job.place:
            tick.records[job.id] = _learnt(tick, job)
        if job.reason != "None" or job.state is not State.PENDING:  # "None" lasts until the scheduler's next pass
            limit = "" if job.stopped_by.startswith(_SEEN_WITHOUT_A_REASON) else job.stopped_by
            if limit != tick.record(job).limited_by:
                tick.amend(job, limited_by=limit)
    for node in tick.world.nodes.values():
        for failure in node.failures:
            failed = tick.jobs.get(failure.job_id)
            is_new = failed and tick.record(failed).failed_run != failure.run and _was_assigned(failed, failure.run)
            if failed and is_new:
                tick.amend(failed, failed_run=failure.run)
                tick.tell(failed, f"Its slice could not be made on {node.node}: {failure.reason}")
                if failure.gpu is not None:
                    tick.resting[gpu_key((node.node, failure.gpu))] = tick.now_s + tick.config.retry_s


def _was_assigned(job: SlurmJob, run: int) -> bool:
    return bool(job.ticket.assignment and job.ticket.assignment.run == run)


def _learnt(tick: Tick, job: SlurmJob) -> JobRecord:
    record, report, shape = tick.record(job), tick.report(job), tick.shape(job.place)
    if record.run != job.run:
        tick.tell(job, f"{'Resumed' if record.could_save else 'Started'} on {job.place}: {record.why or 'admitted'}")
        record = replace(record, run=job.run, elapsed_s=0, earlier_s=record.earlier_s + record.elapsed_s)
    working = not report or report.phase in (Phase.RUNNING, Phase.ENDED)
    return replace(
        record,
        admitted_s=None,
        elapsed_s=job.used_s if working else record.elapsed_s,
        could_save=record.could_save or bool(report and report.can_save),
        knowledge=_known(record.knowledge, report, *shape, tick.config.measure_s)
        if report and shape
        else record.knowledge,
    )


def _known(before: Knowledge, report: Report, model: GpuModel, profile: Profile, measure_s: float) -> Knowledge:
    if report.stage != before.stage:
        before = Knowledge(report.stage, failed_mib=before.failed_mib)
    rates, needs_mib = before.rates, before.needs_mib
    measured = report.rate_s >= measure_s
    if measured and report.rate:
        others = tuple(rate for rate in rates if (rate.model, rate.profile) != (model.name, profile.name))
        if not any(math.isclose(it.batches_per_s, report.rate, rel_tol=_SAME_RATE) for it in set(rates) - set(others)):
            rates = (*others, Rate(model.name, profile.name, model.share(profile), report.rate))
    if report.peak_mib:
        # It is running here, so however tight the fit, it needs no more than this slice.
        needed = min(memory_needed_mib(report.peak_mib, report.peak_is_exact), profile.memory_mib)
        if measured or needed > (needs_mib or math.inf) or needed * 2 > model.whole.memory_mib:
            needs_mib = max(needed, needs_mib or 0)
    return replace(
        before,
        batches=report.batches,
        total=report.total,
        rates=rates,
        needs_mib=needs_mib,
        failed_mib=max(before.failed_mib, profile.memory_mib * (report.phase is Phase.OUT_OF_MEMORY)),
        save_s=before.save_s if report.save_s is None else report.save_s,
        startup_s=before.startup_s if report.startup_s is None else report.startup_s,
    )


def restart_cost_s(known: Knowledge, default_s: float) -> float:
    if known.startup_s is None:
        return default_s
    measured_s = _REQUEUE_S + known.startup_s + (known.save_s or 0.0)
    return max(measured_s, default_s) if known.save_s is None else measured_s
