"""Builds the snapshot that a policy sees. Jobs that are in a move appear where the move will leave them."""

import math
import re
from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from slurm_miso.daemon.control.gate import admission, refused_edits
from slurm_miso.daemon.control.learning import history, mps_samples
from slurm_miso.daemon.control.learning.measurements import restart_cost_s
from slurm_miso.daemon.control.moves.protocol import gpus_of
from slurm_miso.daemon.control.planning import budget, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.queue_window import FAR_BEHIND, QueueWindow
from slurm_miso.daemon.control.slurm_rules import limits, timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.messages import Phase
from slurm_miso.model.snapshot import Gpu, Job, Node, Snapshot
from slurm_miso.policies.order.turns import MAX_BLOCKED
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.speed import similar_jobs

_ENDS_WITH_A_JOB = re.compile(r"Dependency$|Account|Assoc|QOS|Max[A-Z]")  # reasons that another job's end can lift
_ELIGIBLE_LAG_S = 5


def snapshot(tick: Tick, capacity: Capacity) -> Snapshot:
    """Also records, in `tick.reasons`, the reason of each pending job that is left out of the snapshot."""
    legs = {leg.job_id: leg for move in tick.moves for leg in move.legs}
    eligibility, closed = requirements.Eligibility(tick), gpus_of(list(legs.values())) | capacity.clearing
    closed |= capacity.doubled
    in_time, window = timing.Timing(tick, capacity), QueueWindow(tick, capacity)
    policy = definition_of(tick.config.policy)
    closed |= {
        place.gpu_id for holders in capacity.holders.values() for place, _ in holders if not policy.supports(place)
    }
    active = Counter(job.array for job in tick.jobs.values() if job.array and (not job.waiting or job.id in legs))
    jobs: list[Job | None] = []
    for job in sorted(tick.jobs.values(), key=_slurms_order if tick.config.order == "slurm" else _queue_order):
        leg = legs.get(job.id)
        place = leg.target if leg else job.place
        if (
            leg
            and leg.target
            and job.id not in capacity.admitted
            and (not job.place or job.place.node != leg.target.node)
        ):
            capacity.charge(job, leg.target.node)
        if place or leg or not job.waiting:
            if tick.model_of(place):
                jobs.append(in_time.limited(job, _job(tick, capacity, job, place, eligibility, in_move=bool(leg))))
        elif reason := _why_not_eligible(tick, job, active):
            tick.reasons[job.id] = reason
            _note_hold(tick, job)
            if _has_room_for_releasable(tick, job) and _ENDS_WITH_A_JOB.match(admission.stopped_by(tick, job)):
                tick.releasable.append(_job(tick, capacity, job, None, eligibility, in_move=False))
        elif not window.shows(job):
            _note_release(tick, job)
            tick.reasons[job.id] = FAR_BEHIND
        else:
            _note_release(tick, job)
            seen = _job(tick, capacity, job, None, eligibility, in_move=False)
            jobs.append(in_time.limited(job, seen))
            if not jobs[-1] and _has_room_for_releasable(tick, job):
                tick.releasable.append(seen)
            active[job.array or ""] += 1
    nodes = {name: Node(capacity.free_cpus[name], capacity.free_ram_mib[name]) for name in tick.models_on}
    ranked = _with_qos_depths(tick, tuple(job for job in jobs if job))
    unlimited = Snapshot(tick.now_s, _gpus(tick, capacity, closed), ranked, nodes, lengths_s=tick.lengths_s)
    return limits.within(tick, unlimited)


def _queue_order(job: SlurmJob) -> tuple[int, int, bool, int]:
    """Within an array, tasks that have run before come first, so that the array's % limit does not block their
    resumption.
    """
    number, _, task = job.id.partition("_")
    return job.ticket.since, int(number), job.run == 0, int(task or 0)


def _slurms_order(job: SlurmJob) -> tuple[int, int, bool, int]:
    """Among equal priorities, Slurm puts a requeued job behind those that were submitted before the requeue."""
    return job.submitted_s, *_queue_order(job)[1:]


def _why_not_eligible(tick: Tick, job: SlurmJob, active: Mapping[str, int]) -> str:
    if reason := admission.stopped_by(tick, job):
        return f"Slurm is keeping the job pending ({reason})"
    if reason := refused_edits.why_set_aside(tick, job) or limits.why_no_gpus_are_left(tick, job):
        return reason
    for name, _, count in (it.partition(":") for it in job.own_licences):
        if tick.input.cluster.free_licences.get(name, math.inf) < (int(count) if count.isdecimal() else 1):
            return f"too few {name} licences are free"
    array_limit = job.array_limit or job.ticket.array_limit  # squeue's listing has the second only from AdminComment
    if job.array and array_limit and active[job.array] >= array_limit:
        return f"the job's array may run at most {array_limit} at a time"
    return "" if job.most_compute is None else limits.why_over_limit(tick, job, requirements.floor(tick, job))


def _has_room_for_releasable(tick: Tick, job: SlurmJob) -> bool:
    """Such a job may be admitted to its smallest size with no look at the time, so its limit must not stretch."""
    return tick.config.order == "slurm" and len(tick.releasable) < MAX_BLOCKED and not budget.stretches(job)


def _note_hold(tick: Tick, job: SlurmJob) -> None:
    if tick.record(job).held_since_s is None:
        tick.amend(job, held_since_s=tick.now_s)


def _note_release(tick: Tick, job: SlurmJob) -> None:
    """Waiting counts only while a job is eligible. Slurm's EligibleTime covers a first hold that we did not see."""
    record = tick.records.get(job.id)
    if record and record.held_since_s is not None:
        tick.amend(job, held_s=record.held_s + tick.now_s - record.held_since_s, held_since_s=None)
    by_slurm_s = job.eligible_s - job.ticket.since if job.eligible_s and not job.run else 0
    if by_slurm_s > _ELIGIBLE_LAG_S and by_slurm_s > tick.record(job).held_s:
        tick.amend(job, held_s=float(by_slurm_s))


def _with_qos_depths(tick: Tick, jobs: tuple[Job, ...]) -> tuple[Job, ...]:
    ranks = tick.input.cluster.precedence.qos
    if not ranks:
        return jobs
    waiting = {tick.jobs[job.id].qos for job in jobs if not job.place}
    waiting |= {job.qos for job in tick.pool.gpu_jobs if not job.is_running}
    depths = Counter(victim for name in waiting & ranks.keys() for victim in ranks[name].preempts if victim != name)
    tick.qos_depths = depths
    if not depths:
        return jobs
    tick.releasable = [replace(job, qos_depth=depths[tick.jobs[job.id].qos]) for job in tick.releasable]
    return tuple(replace(job, qos_depth=depths[tick.jobs[job.id].qos]) for job in jobs)


def _gpus(tick: Tick, capacity: Capacity, closed: set[GpuId]) -> tuple[Gpu, ...]:
    return tuple(
        Gpu(*gpu_id, gpu.model, capacity.blocked[gpu_id], open=tick.is_in_service(gpu_id) and gpu_id not in closed)
        for gpu_id, gpu in tick.gpus.items()
        if gpu.model
    )


def _job(
    tick: Tick,
    capacity: Capacity,
    job: SlurmJob,
    place: Place | None,
    eligibility: requirements.Eligibility,
    *,
    in_move: bool,
) -> Job:
    record = tick.record(job)
    known, resizable = record.knowledge, not requirements.pinned_because(tick, job)
    earlier = history.of(tick, job)
    restart_s = restart_cost_s(known, (earlier and earlier.restart_s) or tick.config.restart_cost_s)
    if earlier and known.rates and not similar_jobs.agree(known.rates, earlier.rates):
        earlier = None
    usual_total = similar_jobs.usual_total(earlier.totals) if earlier else None
    predicted = known.predicted or (earlier.predicted if earlier else ())
    return Job(
        id=job.id,
        submitted_s=job.ticket.since + record.held_s,
        floor=requirements.floor(tick, job),
        place=place,
        resizable=resizable,
        movable=not place
        or (resizable and not in_move and not requirements.why_out_of_restarts(tick, job) and _can_save_now(tick, job)),
        started=record.could_save,
        restarts=tick.restarts(job),
        restart_cost_s=restart_s,
        worked_s=record.earlier_s + record.elapsed_s,
        batches=known.batches,
        total=known.total or usual_total,
        rates=known.rates,
        priority=max(1, job.priority),
        cpus=capacity.cpus(job),
        ram_mib=job.ram_mib,
        nodes=eligibility.nodes(job),
        like_rates=earlier.rates if earlier else (),
        predicted=predicted,
        user=job.uid,
        may_share=not record.failed_under_mps,
        profiled=known.profiled or bool(predicted),
        sampled=bool(known.samples) and mps_samples.is_sampled(tick, job),
        served_s=record.served_s,
        names_its_size="g." in job.ticket.request,
        urgent=not job.batch or any(map(tick.config.urgent_partitions.__contains__, job.partitions)),
        tier=job.tier,
        preemptible=bool(job.preempt_mode),
        limit_s=budget.left_s(job, record, restart_s),
        limit_stretches=budget.stretches(job),
        ends_by_s=_ends_by_s(tick, job, place) if place else None,
    )


def _ends_by_s(tick: Tick, job: SlurmJob, place: Place) -> float | None:
    if job.limit_s is None:
        return None
    if place == job.place:
        return tick.now_s + job.limit_s - (0 if job.state is State.PENDING else job.used_s)
    coming = timing.budget_in(tick, job, place)
    return tick.now_s + coming.limit_s if coming else None


def _can_save_now(tick: Tick, job: SlurmJob) -> bool:
    report = tick.report(job)
    if not (report and report.can_save and report.phase is Phase.RUNNING and job.state is State.RUNNING):
        return False
    near_its_limit = job.limit_s is not None and job.limit_s - job.used_s < tick.config.save_timeout_s
    return not near_its_limit and not tick.input.controls.paused and tick.now_s >= tick.record(job).backoff_until_s
