"""Builds the snapshot that a policy sees. Jobs that are in a move appear where the move will leave them."""

from collections import Counter
from collections.abc import Mapping

from slurm_miso.control import budget, gate, history, limits, mps_samples, refused_edits, requirements
from slurm_miso.control.capacity import Capacity
from slurm_miso.control.moves import gpus_of
from slurm_miso.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.messages import Phase
from slurm_miso.model.snapshot import Gpu, Job, Node, Snapshot
from slurm_miso.policies.registry import definition_of
from slurm_miso.speed import similar_jobs


def snapshot(tick: Tick, capacity: Capacity) -> Snapshot:
    """Also records, in `tick.reasons`, the reason of each pending job that is left out of the snapshot."""
    legs = {leg.job_id: leg for move in tick.moves for leg in move.legs}
    eligibility, closed = requirements.Eligibility(tick), gpus_of(list(legs.values())) | capacity.clearing
    policy = definition_of(tick.config.policy)
    closed |= {
        place.gpu_id for holders in capacity.holders.values() for place, _ in holders if not policy.supports(place)
    }
    active = Counter(job.array for job in tick.jobs.values() if job.array and (not job.waiting or job.id in legs))
    jobs = []
    for job in sorted(tick.jobs.values(), key=_queue_order):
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
                jobs.append(_job(tick, capacity, job, place, eligibility, in_move=bool(leg)))
        elif reason := _why_not_eligible(tick, job, active):
            tick.reasons[job.id] = reason
        else:
            jobs.append(_job(tick, capacity, job, None, eligibility, in_move=False))
            active[job.array or ""] += 1
    nodes = {name: Node(capacity.free_cpus[name], capacity.free_ram_mib[name]) for name in tick.models_on}
    unlimited = Snapshot(tick.now_s, _gpus(tick, capacity, closed), tuple(jobs), nodes, lengths_s=tick.lengths_s)
    return limits.within(tick, unlimited)


def _queue_order(job: SlurmJob) -> tuple[int, int, bool, int]:
    """Within an array, tasks that have run before come first, so that the array's % limit does not block their
    resumption.
    """
    number, _, task = job.id.partition("_")
    return job.ticket.since, int(number), job.run == 0, int(task or 0)


def _why_not_eligible(tick: Tick, job: SlurmJob, active: Mapping[str, int]) -> str:
    if reason := gate.stopped_by(tick, job):
        return f"Slurm is keeping the job pending ({reason})"
    if reason := refused_edits.why_set_aside(tick, job) or limits.why_no_gpus_are_left(tick, job):
        return reason
    array_limit = job.array_limit or job.ticket.array_limit  # squeue's listing has the second only from AdminComment
    if job.array and array_limit and active[job.array] >= array_limit:
        return f"the job's array may run at most {array_limit} at a time"
    return "" if job.most_compute is None else limits.why_over_limit(tick, job, requirements.floor(tick, job))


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
    if earlier and not similar_jobs.agree(known.rates, earlier.rates):
        earlier = None
    usual_total = similar_jobs.usual_total(earlier.totals) if earlier else None
    predicted = known.predicted or (earlier.predicted if earlier else ())
    return Job(
        id=job.id,
        submitted_s=job.ticket.since,
        floor=requirements.floor(tick, job),
        place=place,
        resizable=resizable,
        movable=not place
        or (resizable and not in_move and not requirements.why_out_of_restarts(tick, job) and _can_save_now(tick, job)),
        started=record.could_save,
        restarts=tick.restarts(job),
        restart_cost_s=requirements.restart_s(tick, job),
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
        urgent=not job.batch or any(name in tick.config.urgent_partitions for name in job.partitions),
        tier=job.tier,
        preemptible=bool(job.preempt_mode),
        limit_s=requirements.time_left_s(tick, job),
        limit_stretches=budget.stretches(job),
        ends_by_s=_ends_by_s(tick, job, place) if place else None,
    )


def _ends_by_s(tick: Tick, job: SlurmJob, place: Place) -> float | None:
    if job.limit_s is None:
        return None
    if place == job.place:
        return tick.now_s + job.limit_s - (0 if job.state is State.PENDING else job.used_s)
    coming = gate.budget_in(tick, job, place)
    return tick.now_s + coming.limit_s if coming else None


def _can_save_now(tick: Tick, job: SlurmJob) -> bool:
    report = tick.report(job)
    if not (report and report.can_save and report.phase is Phase.RUNNING and job.state is State.RUNNING):
        return False
    near_its_limit = job.limit_s is not None and job.limit_s - job.used_s < tick.config.save_timeout_s
    return not near_its_limit and not tick.input.controls.paused and tick.now_s >= tick.record(job).backoff_until_s
