"""One tick: the steps that turn the state of the cluster and the policy's plan into the next safe actions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.gate import closing, comments, drift, gpu_failures, lost_jobs, refused_edits
from slurm_miso.daemon.control.learning import history, measurements, mps_samples
from slurm_miso.daemon.control.leases import held_leases, lenders, pool_input, setbacks, waiting_leases
from slurm_miso.daemon.control.leases import status as lease_status
from slurm_miso.daemon.control.moves import arrivals, evictions, instructions, interruptions, protocol, stopped_jobs
from slurm_miso.daemon.control.outputs import Outputs
from slurm_miso.daemon.control.planning import job_queue, policy_call, policy_input, reasons
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.routing import kinds, offers, undoing
from slurm_miso.daemon.control.routing import pauses as routing_pauses
from slurm_miso.daemon.control.slurm_rules import claims, shared_nodes
from slurm_miso.daemon.control.tick import Tick, TickInput
from slurm_miso.model.actions import Action, SubmitLease
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import LeaseStatus, Problem
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.plan import Policy
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.routing.router import Router


@dataclass(frozen=True)
class Decision:
    ledger: Ledger  # to be stored before any action is taken
    actions: tuple[Action, ...]  # in the order in which they are taken
    events: tuple[tuple[SlurmJob, str], ...]  # for the jobs' event logs
    reasons: Mapping[str, str]
    busy: bool  # something is under way, so the next tick should come soon
    refusal: str = ""  # why the policy's plan was not carried out, for the operator
    problems: tuple[Problem, ...] = ()
    leases: tuple[LeaseStatus, ...] = ()
    snapshot: Snapshot | None = None  # what the policy was shown


def reconcile(
    observed: TickInput, ledger: Ledger, config: Config, policy: Policy, router: Router | None = None
) -> Decision:
    """Pure. Each tick starts from what it observes, whether or not the last tick's actions succeeded.

    A step sees only its arguments. `tick` is read-only, and has the ledger as the earlier steps have left it.
    """
    out = Outputs()
    tick = Tick.start(observed, ledger, config)

    # Learn what has happened since the last tick.
    tick = out.take(tick, interruptions.explain(tick))
    tick = out.take(tick, measurements.record_starts(tick))
    tick = out.take(tick, measurements.record_reports(tick))
    tick = out.take(tick, measurements.record_failed_starts(tick))
    tick = out.take(tick, gpu_failures.record(tick))
    tick = out.take(tick, refused_edits.record(tick))
    tick = out.take(tick, mps_samples.sample(tick))
    tick = out.take(tick, kinds.learn(tick))
    tick = out.take(tick, history.update(tick, ledger.jobs))

    # Take back the slices of `gpu:1` jobs that have not started, and offer slices to others.
    tick = out.take(tick, routing_pauses.after_refusals(tick))
    tick = out.take(tick, undoing.follow(tick))
    offered = offers.make(tick, router)
    tick, routed_sizes = tick.with_jobs(offered.jobs), offered.sizes

    # Carry on with what is under way.
    held = drift.newly_held(tick)
    tick = out.take(tick.with_jobs(held) if held else tick, drift.hold(held))
    tick = out.take(tick, closing.keep_closed(tick))
    tick = out.take(tick, lost_jobs.recover(tick))
    tick = out.take(tick, protocol.advance(tick))
    capacity, admissions = arrivals.admit(tick, Capacity.observe(tick), routed_sizes)
    tick = out.take(tick, admissions)
    tick = out.take(tick, protocol.refund_stalls(tick))
    tick = out.take(tick, stopped_jobs.answer(tick))
    tick = out.take(tick, setbacks.forget_old(tick))
    tick = out.take(tick, waiting_leases.record_refusals(tick))
    tick = out.take(tick, held_leases.record_failures(tick))

    # Ask the policy.
    capacity = capacity.with_room_kept_for(tick.legs)
    queue = job_queue.sort_out(tick, capacity, routed_sizes)
    tick = out.take(tick, job_queue.record_waits(tick, queue))
    occupied = capacity.occupied_gpus(tick.legs)
    stocks = lenders.stocks(tick, occupied)
    view = policy_input.view(tick, capacity, queue, routed_sizes)
    view = pool_input.with_pool(tick, view, stocks, occupied)
    view = shared_nodes.keep_jobs_in_place(tick, capacity, view)
    plan, refusal = policy_call.checked_plan(tick, policy, claims.for_policy(tick, capacity, view))
    tick = out.take(tick, reasons.after_plan(tick, view, plan, routed_sizes))

    # Begin the plan's moves, and put in Slurm's own queue the jobs that must wait there.
    forced = evictions.forced(tick, view, plan.changes)
    way = claims.make_way(tick, capacity, view, [*plan.changes, *forced])
    tick = out.take(tick, way.results)
    tick = out.take(tick, protocol.begin(tick, way.ready))
    capacity, admissions = arrivals.admit(tick, capacity, routed_sizes)
    tick = out.take(tick, admissions)
    tick = out.take(tick, claims.update(tick, capacity, view, way, routed_sizes, out.reasons))

    # Borrow and give back GPUs. This comes after the moves and claims, since a GPU that they use is kept.
    plan = claims.keeping_leases(plan, capacity, out.actions)
    occupied = capacity.occupied_gpus(tick.legs)
    tick = out.take(tick, waiting_leases.follow(tick, plan.lease_requests, stocks))
    tick = out.take(tick, held_leases.follow(tick, view.snapshot, plan, stocks, occupied))
    if not refusal:  # without a plan, nothing would give an empty GPU back
        tick = out.take(tick, held_leases.renew(tick))
    tick = out.take(tick, held_leases.preempt_stayers(tick, view.snapshot))

    # Tell the wrappers and the users.
    tick = out.take(tick, instructions.send(tick))
    tick = out.take(tick, reasons.of_moves(tick))
    tick = out.take(tick, drift.release(tick, out.edited_jobs()))
    tick = out.take(tick, comments.tidy(tick, out.edited_jobs()))
    tick = out.take(tick, comments.post_notes(tick, out.reasons, out.edited_jobs()))

    return Decision(
        ledger=replace(tick.ledger, memory=plan.memory, policy=config.policy if plan.memory else ""),
        actions=tuple(sorted(out.actions, key=lambda action: action.phase)),
        events=tuple(out.events),
        reasons=out.reasons,
        busy=_is_busy(tick, capacity, out.actions),
        refusal=refusal,
        problems=_problems(tick, view.snapshot, refusal),
        leases=tuple(lease_status.describe(tick)),
        snapshot=view.snapshot,
    )


def _is_busy(tick: Tick, capacity: Capacity, actions: Iterable[Action]) -> bool:
    return (
        bool(tick.ledger.moves or capacity.clearing)
        or any(job.state is State.PENDING and job.place for job in tick.jobs.values())
        or any(isinstance(action, SubmitLease) for action in actions)
        or lease_status.is_changing(tick)
    )


def _problems(tick: Tick, snapshot: Snapshot, refusal: str) -> tuple[Problem, ...]:
    return (
        *policy_call.problems(refusal),
        *drift.problems(tick),
        *lost_jobs.problems(tick),
        *gpu_failures.problems(tick),
        *refused_edits.problems(tick),
        *policy_input.problems(tick),
        *setbacks.problems(tick),
        *waiting_leases.problems(tick),
        *held_leases.problems(tick, snapshot),
    )
