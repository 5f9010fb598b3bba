"""Turns the state of the cluster and the policy's plan into the next safe actions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial

from slurm_miso.config import Config
from slurm_miso.daemon.control.gate import admission, gpu_failures, refused_edits
from slurm_miso.daemon.control.learning import history, measurements, mps_samples
from slurm_miso.daemon.control.leases import lease_status
from slurm_miso.daemon.control.leases.pool_steps import PoolSteps
from slurm_miso.daemon.control.moves import evictions, interruptions, orders, protocol, stopped_jobs
from slurm_miso.daemon.control.planning import policy_input, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.routing import routing
from slurm_miso.daemon.control.slurm_rules.claims import Claims
from slurm_miso.daemon.control.tick import Tick, TickInput
from slurm_miso.model.actions import Action, SubmitLease
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import LeaseStatus, Problem
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.plan import Memory, Plan, Policy
from slurm_miso.model.snapshot import Floor, Snapshot
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.validation import PlanRefused, call_policy, validate


@dataclass(frozen=True)
class Decision:
    ledger: Ledger  # to be stored before any action is taken
    actions: tuple[Action, ...]
    events: tuple[tuple[SlurmJob, str], ...]  # for the jobs' event logs
    reasons: Mapping[str, str]
    busy: bool  # something is under way, so the next tick should come soon
    refusal: str = ""  # why the policy's plan was not carried out, for the operator
    problems: tuple[Problem, ...] = ()
    leases: tuple[LeaseStatus, ...] = ()
    snapshot: Snapshot | None = None  # what the policy was shown


def reconcile(observed: TickInput, ledger: Ledger, config: Config, policy: Policy) -> Decision:
    """Pure. Each tick starts from what it observes, whether or not the last tick's actions succeeded."""
    tick = Tick(observed, ledger, config)
    capacity = Capacity(tick)
    interruptions.record(tick)
    measurements.record_reports(tick)
    gpu_failures.record(tick)
    refused_edits.record(tick)
    mps_samples.sample(tick)
    history.update(tick, ledger.jobs)
    routing.size_jobs(tick)
    admission.keep_closed(tick)
    protocol.advance(tick, capacity)
    stopped_jobs.answer(tick)

    pool = PoolSteps(tick, capacity)
    snapshot = pool.with_pool(policy_input.snapshot(tick, capacity))
    # A policy cannot be expected to understand the memory of the one before it.
    memory = ledger.memory if ledger.policy in ("", config.policy) else {}
    claims = Claims(tick, capacity, snapshot)
    plan, refusal = _checked_plan(config, policy, claims.for_policy(), memory)
    _give_reasons(tick, snapshot, plan)
    protocol.begin(tick, claims.make_way([*plan.changes, *evictions.forced(tick, snapshot, plan.changes)]), capacity)
    claims.update()
    pool.follow(snapshot, claims.keeping_leases(plan))

    orders.send(tick)
    _describe_moves(tick)
    admission.tidy_comments(tick)
    admission.post_notes(tick)
    kept = tick.last_move, tick.gpu_backoff, plan.memory, tick.history, tick.lengths_s
    after = Ledger(
        *(tick.records, tuple(tick.moves), *kept, config.policy if plan.memory else "", tick.gpu_failures),
        leases=tick.pool.records,
        lease_setbacks=tick.pool.setbacks,
        lease_scopes=tick.pool.scopes,
        last_end_s=tick.last_end_s,
    )
    problems, leases = (*_problems(tick, refusal), *pool.problems(snapshot)), tuple(lease_status.describe(tick))
    told = tuple(tick.events), tick.reasons, _is_busy(tick, capacity), refusal, problems, leases
    return Decision(after, tuple(tick.actions), *told, snapshot)


def _is_busy(tick: Tick, capacity: Capacity) -> bool:
    return (
        bool(tick.moves or capacity.clearing)
        or any(job.state is State.PENDING and job.place for job in tick.jobs.values())
        or any(isinstance(action, SubmitLease) for action in tick.actions)
        or lease_status.is_changing(tick)
    )


def _problems(tick: Tick, refusal: str) -> Iterator[Problem]:
    if refusal:
        yield Problem(refusal, "This is a bug in the policy. Report it, choose another, and run `slurm-miso reload`.")
    yield from gpu_failures.problems(tick)
    yield from refused_edits.problems(tick)
    for node in _never_woken(tick):
        text = f"{node} is powered down and has never reported its GPUs, so no MIG job will wake it"
        yield Problem(text, f"Start it once: scontrol update NodeName={node} State=POWER_UP")


def _never_woken(tick: Tick) -> list[str]:
    unreported = (tick.input.cluster.nodes.get(it) for it in tick.config.managed.nodes if it not in tick.input.nodes)
    return [node.name for node in unreported if node and node.asleep]


def _checked_plan(config: Config, policy: Policy, snapshot: Snapshot, memory: Memory) -> tuple[Plan, str]:
    """A refused plan is replaced by one that changes nothing. The rest of the tick goes on, so moves still finish."""
    try:
        plan = call_policy(policy, snapshot, memory)
        validate(snapshot, plan, uses_mps=definition_of(config.policy).uses_mps)
    except PlanRefused as error:
        reason = f"the plan of the policy {config.policy} was refused; `slurm-miso status` shows why"
        waiting = dict.fromkeys((job.id for job in snapshot.jobs if not job.place), reason)
        return Plan(waiting=waiting, memory=memory), f"the plan of the policy {config.policy} was refused: {error}"
    return plan, ""


def _give_reasons(tick: Tick, snapshot: Snapshot, plan: Plan) -> None:
    serving = {gpu_id[0] for gpu_id in tick.gpus if tick.is_in_order(gpu_id)}
    why_unplaceable = cache(partial(_why_unplaceable, tick, serving))
    for seen in snapshot.jobs:
        job = tick.jobs[seen.id]
        if not seen.place:
            tick.reasons[job.id] = why_unplaceable(seen.floor, seen.nodes) or plan.waiting.get(
                job.id, "no slice is free for this job"
            )
            if routed := tick.routed_sizes.get(job.id):
                tick.reasons[job.id] += f"; {routed.reason}"
        elif job.ticket.routed:
            tick.reasons[job.id] = tick.record(job).why
        elif pinned := requirements.pinned_because(tick, job) or requirements.why_out_of_restarts(tick, job):
            tick.reasons[job.id] = f"{tick.record(job).why or 'admitted'}; pinned, since {pinned}"
        elif seen.id in tick.immovable:
            tick.reasons[job.id] = f"{tick.record(job).why or 'admitted'}; not resized, since {tick.immovable[job.id]}"
        else:
            tick.reasons[job.id] = tick.record(job).why


def _why_unplaceable(tick: Tick, serving: set[str], floor: Floor, nodes: frozenset[str] | None) -> str:
    if not tick.models:
        return "no node has reported a usable GPU"
    if nodes is not None and not nodes:
        return (
            "no node with managed GPUs suits this job now: check its partition, --nodelist, --exclude and --constraint"
        )
    if not serving or (nodes and nodes.isdisjoint(serving)):
        return "the GPUs that this job may use are drained or out of service"
    if not any(floor.smallest(model) for model in tick.models):
        return "no GPU in service has a slice that is large enough for this job"
    return ""


def _describe_moves(tick: Tick) -> None:
    for leg in (leg for move in tick.moves for leg in move.legs):
        doing = "moving to" if leg.source else "about to start on"
        tick.reasons[leg.job_id] = f"{doing} {leg.target or 'the queue'}: {leg.reason}"
