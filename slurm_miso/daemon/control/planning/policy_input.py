"""Builds the snapshot that a policy sees. Jobs that are in a move appear where the move will leave them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from slurm_miso.daemon.control.gate import admission
from slurm_miso.daemon.control.learning import history, mps_samples
from slurm_miso.daemon.control.learning.measurements import restart_cost_s
from slurm_miso.daemon.control.planning import budget, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.job_queue import JobQueue
from slurm_miso.daemon.control.planning.view import RoutedSizes, View
from slurm_miso.daemon.control.slurm_rules import limits, timing
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import gpus_of
from slurm_miso.model.messages import Phase
from slurm_miso.model.snapshot import Floor, Gpu, Job, Node, Snapshot
from slurm_miso.policies.order.turns import MAX_BLOCKED
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.speed import similar_jobs

_ENDS_WITH_A_JOB = re.compile(r"Dependency$|Account|Assoc|QOS|Max[A-Z]")  # reasons that another job's end can lift


def view(tick: Tick, capacity: Capacity, queue: JobQueue, routed_sizes: RoutedSizes) -> View:
    targets = {leg.job_id: leg.target for leg in tick.legs}
    eligibility, in_time = requirements.Eligibility(tick), timing.Timing(tick, capacity)
    shown: list[Job] = []
    releasable: list[Job] = []
    left_out, immovable = {}, {}

    def describe(job: SlurmJob, place: Place | None) -> Job:
        floor, nodes = requirements.floor(tick, job, routed_sizes), eligibility.nodes(job)
        return _job(tick, job, place, floor, nodes, cpus=capacity.cpus(job), in_move=job.id in targets)

    for job in queue.jobs:
        if job.id in queue.held:
            if _may_be_releasable(tick, job, releasable) and _ENDS_WITH_A_JOB.match(admission.stopped_by(tick, job)):
                releasable.append(describe(job, None))
            continue
        place = targets.get(job.id, job.place)
        is_waiting = not place and job.waiting and job.id not in targets
        if not (is_waiting or tick.model_of(place)):
            continue
        seen = describe(job, place)
        limited = in_time.limited(job, seen)
        if isinstance(limited, Job):
            shown.append(limited)
        elif place:
            shown.append(seen)
            immovable[job.id] = limited.why
        else:
            left_out[job.id] = limited.why
            if _may_be_releasable(tick, job, releasable):
                releasable.append(seen)

    depths = _qos_depths(tick, shown)
    snapshot = Snapshot(
        now_s=tick.now_s,
        gpus=_gpus(tick, capacity),
        jobs=_with_qos_depths(tick, shown, depths),
        nodes={name: _node(tick, capacity, name) for name in tick.models_on},
        lengths_s=tick.ledger.lengths_s,
    )
    return View(
        snapshot=limits.within(tick, snapshot),
        left_out=left_out,
        immovable=immovable,
        releasable=_with_qos_depths(tick, releasable, depths),
        qos_depths=depths,
    )


def problems(tick: Tick) -> Iterator[Problem]:
    for name in tick.config.managed.nodes:
        node = tick.input.cluster.nodes.get(name)
        if node and node.asleep and name not in tick.input.nodes:
            text = f"{name} is powered down and has never reported its GPUs, so no MIG job will wake it"
            yield Problem(text, f"Start it once: scontrol update NodeName={name} State=POWER_UP")


def _may_be_releasable(tick: Tick, job: SlurmJob, so_far: Sequence[Job]) -> bool:
    """Such a job may be admitted to its smallest size with no look at the time, so its limit must not stretch."""
    return tick.config.order == "slurm" and len(so_far) < MAX_BLOCKED and not budget.stretches(job)


def _qos_depths(tick: Tick, jobs: Sequence[Job]) -> Counter[str]:
    ranks = tick.input.cluster.precedence.qos
    if not ranks:
        return Counter()
    waiting = {tick.jobs[job.id].qos for job in jobs if not job.place}
    waiting |= {job.qos for job in tick.pool.gpu_jobs if not job.is_running}
    return Counter(victim for name in waiting & ranks.keys() for victim in ranks[name].preempts if victim != name)


def _with_qos_depths(tick: Tick, jobs: Sequence[Job], depths: Counter[str]) -> tuple[Job, ...]:
    if not depths:
        return tuple(jobs)
    return tuple(replace(job, qos_depth=depths[tick.jobs[job.id].qos]) for job in jobs)


def _node(tick: Tick, capacity: Capacity, name: str) -> Node:
    free_cpus, free_ram_mib = capacity.free_cpus[name], capacity.free_ram_mib[name]
    node = tick.input.cluster.nodes.get(name)
    if not node:
        return Node(free_cpus, free_ram_mib)
    gpus = max(node.gpus, len(node.mig_types), 1)
    return Node(free_cpus, free_ram_mib, node.cpus / gpus, node.ram_mib / gpus)


def _gpus(tick: Tick, capacity: Capacity) -> tuple[Gpu, ...]:
    policy = definition_of(tick.config.policy)
    closed = {*gpus_of(tick.legs), *capacity.clearing, *capacity.doubled}
    closed.update(
        gpu_id for gpu_id, held in capacity.holders.items() for place, _ in held if not policy.supports(place)
    )
    return tuple(
        Gpu(*gpu_id, gpu.model, capacity.blocked[gpu_id], open=tick.is_in_service(gpu_id) and gpu_id not in closed)
        for gpu_id, gpu in tick.gpus.items()
        if gpu.model
    )


def _job(
    tick: Tick,
    job: SlurmJob,
    place: Place | None,
    floor: Floor,
    nodes: frozenset[str] | None,
    *,
    cpus: int,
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
        floor=floor,
        place=place,
        resizable=resizable,
        movable=not place or (resizable and not in_move and _can_move_now(tick, job)),
        started=record.could_save,
        restarts=tick.restarts(job),
        restart_cost_s=restart_s,
        worked_s=record.earlier_s + record.elapsed_s,
        batches=known.batches,
        total=known.total or usual_total,
        rates=known.rates,
        priority=max(1, job.priority),
        cpus=cpus,
        ram_mib=job.ram_mib,
        nodes=nodes,
        like_rates=earlier.rates if earlier else (),
        predicted=predicted,
        user=job.uid,
        may_share=not record.failed_under_mps and not job.ticket.own,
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


def _can_move_now(tick: Tick, job: SlurmJob) -> bool:
    if requirements.why_out_of_restarts(tick, job):
        return False
    report = tick.report(job)
    if not (report and report.can_save and report.phase is Phase.RUNNING and job.state is State.RUNNING):
        return False
    near_its_limit = job.limit_s is not None and job.limit_s - job.used_s < tick.config.save_timeout_s
    return not near_its_limit and tick.input.may_requeue and tick.now_s >= tick.record(job).backoff_until_s
