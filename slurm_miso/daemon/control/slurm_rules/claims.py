"""Lets waiting jobs stand in Slurm's own queue, so that Slurm reserves CPUs and RAM for them and preempts for them.

A job with a claim has been admitted to a place, although it cannot start there yet. It still counts as waiting, and the
claim is withdrawn when a plan has a better use for the job or the place. Slurm may start the job at any moment, so a
claim may overlap another job's place only if their `mig` counts together exceed the GPU's.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.daemon.control.gate import admission
from slurm_miso.daemon.control.moves import protocol
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.view import RoutedSizes, View
from slurm_miso.daemon.control.results import Reasons, Result, Results, amend
from slurm_miso.daemon.control.slurm_rules import preemption
from slurm_miso.daemon.control.slurm_rules.claim_queue import ClaimQueue
from slurm_miso.daemon.control.slurm_rules.openings import Opening, Prospect
from slurm_miso.daemon.control.slurm_rules.shared_nodes import SharedNodes
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import Action, ActionPhase, Update
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.ledger import Leg, gpus_of
from slurm_miso.model.plan import Change, Plan
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.order.ranking import Ranking

_SCHEDULER_PASS_S = 2.5  # Slurm has looked at its queue again this long after a job's end
_WHY = {
    Prospect.NOTHING: "Slurm has other jobs to serve first on {node}, and this job is in its queue for {profile}",
    Prospect.CPUS: "the job is in Slurm's queue for CPUs and RAM on {node}, where {profile} is free for it",
    Prospect.VICTIMS: "the job is in Slurm's queue, to preempt job {other} on {node}",
    Prospect.VICTIMS_AND_CPUS: "the job is in Slurm's queue, to preempt job {other} and get CPUs and RAM on {node}",
    Prospect.TENANTS: "the job is in Slurm's queue for {profile} on {node}, which other jobs hold or get first",
}


@dataclass(frozen=True)
class Way:
    """Which of a plan's changes can begin now. The others wait a tick, until Slurm shows that claims have gone."""

    ready: Sequence[Change]
    postponed: Sequence[Change] = ()
    withdrawn: Set[str] = frozenset()  # the jobs whose claims were in the way
    results: Sequence[Result] = ()


def for_policy(tick: Tick, capacity: Capacity, view: View) -> Snapshot:
    """A claim on free slots keeps them, and the job is then placed only if another node can start it."""
    snapshot, releasable = view.snapshot, {job.id for job in view.releasable}
    on_free_slots = {
        job_id: place
        for job_id, place in _standing(capacity).items()
        if _is_on_free_slots(tick, capacity, place) and job_id not in releasable
    }
    if not (on_free_slots or view.immovable):
        return snapshot
    kept: defaultdict[GpuId, int] = defaultdict(int)
    for place in on_free_slots.values():
        kept[place.gpu_id] |= tick.slots(place)

    def shown(job: Job) -> Job:
        if place := on_free_slots.get(job.id):
            nodes = frozenset(tick.models_on) if job.nodes is None else job.nodes
            return replace(job, nodes=nodes - {place.node})
        return replace(job, movable=False) if job.id in view.immovable else job

    gpus = (replace(gpu, blocked=gpu.blocked | kept[gpu.id]) if gpu.id in kept else gpu for gpu in snapshot.gpus)
    return replace(snapshot, gpus=tuple(gpus), jobs=tuple(map(shown, snapshot.jobs)))


def make_way(tick: Tick, capacity: Capacity, view: View, changes: Sequence[Change]) -> Way:
    early = _too_early(tick, view, changes)
    if not (capacity.claims or early):
        return Way(ready=changes)
    by_id = {change.job_id: change for change in changes}
    ready: list[Change] = []
    postponed: list[Change] = []
    withdrawn: set[str] = set()
    results: list[Result] = []
    for legs in protocol.by_shared_gpu(protocol.legs_of(tick, changes)):
        group = [by_id[leg.job_id] for leg in legs]
        if any(leg.job_id in early for leg in legs):
            postponed += group
            continue
        in_the_way = set()
        for leg in legs:
            results += _avoid_node_left(tick, capacity, leg)
            in_the_way |= _claims_in_the_way(tick, capacity, leg)
        for job_id in sorted(in_the_way - withdrawn):
            results.append(_withdraw(tick.jobs[job_id], "the plan has another use for the job or for its place"))
        withdrawn |= in_the_way
        if in_the_way:
            postponed += group
        else:
            ready += group
    return Way(ready=ready, postponed=postponed, withdrawn=withdrawn, results=results)


def update(
    tick: Tick, capacity: Capacity, view: View, way: Way, routed_sizes: RoutedSizes, reasons: Mapping[str, str]
) -> Results:
    """Makes, keeps and withdraws claims, and preempts, once the plan's moves have begun."""
    ranking, shared = _ranking(tick, view), SharedNodes(tick, capacity)
    if not (capacity.claims or ranking.is_exact or _has_victims(view) or _may_lack_cpus_or_ram(capacity, view, shared)):
        return
    queue = ClaimQueue(tick, capacity, view, ranking, shared)
    legs = tick.legs + protocol.legs_of(tick, way.postponed)
    wanted = dict(queue.openings(but_for=_needing_no_claim(tick, legs)))
    yield from _withdraw_unwanted(tick, capacity, way, wanted)

    unsettled = gpus_of(leg for leg in legs if leg.job_id not in capacity.admitted) | capacity.clearing
    starting_on = {place.node for place in capacity.admitted.values()}
    seen = {job.id: job for job in view.snapshot.jobs + view.releasable}
    releasable = {job.id for job in view.releasable}
    for job_id, opening in wanted.items():
        job, place = tick.jobs[job_id], opening.place
        why = reasons[job_id] if job_id in releasable else _why_it_waits(opening)
        if job.claim == place:
            yield Reasons({job_id: why})
        if job.claim or place.gpu_id in unsettled or _would_race(capacity, ranking, seen, job_id, place):
            continue
        if not admission.may_start(tick, job, place.node, starting_on):
            continue
        if not queue.places.is_guarded(place):
            yield Reasons({job_id: f"job {opening.in_the_way[0].id} is being preempted for this job"})
            results = list(preemption.carry_out(tick, job, opening.in_the_way))
            yield from results
            tick = tick.after(results)  # the next job may have the same victims
        elif not capacity.clashing_claims(place):
            yield Reasons({job_id: why})
            why_size = admission.why_size(job, routed_sizes, "its turn came in Slurm's queue")
            yield from admission.admit(tick, job, place, why_size, waits_because=why)
            starting_on.add(place.node)


def keeping_leases(plan: Plan, capacity: Capacity, actions: Iterable[Action]) -> Plan:
    """A GPU with a claim looks idle to the plan, but Slurm may start the job on it at any moment."""
    claimed = set(capacity.claims)
    for action in actions:
        ticket = action.ticket if isinstance(action, Update) and action.node else None
        if ticket and ticket.claims and ticket.assignment:
            claimed.add(ticket.assignment.place.gpu_id)
    kept = (it for it in plan.lease_changes if it.until_s is not None or it.gpu_id not in claimed)
    return replace(plan, lease_changes=tuple(kept))


def _standing(capacity: Capacity) -> dict[str, Place]:
    return {job_id: place for claims in capacity.claims.values() for job_id, place in claims.items()}


def _is_on_free_slots(tick: Tick, capacity: Capacity, claim: Place) -> bool:
    return not tick.slots(claim) & capacity.held[claim.gpu_id]


def _ranking(tick: Tick, view: View) -> Ranking:
    return Ranking(replace(view.snapshot, jobs=view.snapshot.jobs + view.releasable), tick.config.rules)


def _too_early(tick: Tick, view: View, changes: Sequence[Change]) -> set[str]:
    """The jobs that must let Slurm find out whether a job's end has made a better job eligible."""
    if not (view.releasable and tick.now_s < tick.ledger.last_end_s + _SCHEDULER_PASS_S):
        return set()
    ranking = _ranking(tick, view)
    best, changed = min(view.releasable, key=ranking.position), {change.job_id for change in changes}
    starting = (job for job in view.snapshot.jobs if job.id in changed and not job.place)
    return {job.id for job in starting if ranking.outranks(best, job)}


def _claims_in_the_way(tick: Tick, capacity: Capacity, leg: Leg) -> set[str]:
    job_ids = {leg.job_id} if tick.jobs[leg.job_id].claim else set()
    if leg.source:  # a claim would take the slots that the job leaves
        job_ids.update(job_id for gpu_id in gpus_of([leg]) for job_id in capacity.claims_on(gpu_id))
    elif leg.target:
        job_ids.update(capacity.clashing_claims(leg.target))
    return job_ids


def _avoid_node_left(tick: Tick, capacity: Capacity, leg: Leg) -> Results:
    """A job that Slurm kept waiting on a node is not sent straight back there, if it waits on the next one too."""
    job = tick.jobs[leg.job_id]
    claim = job.claim
    if claim and leg.target and claim.node != leg.target.node and _is_on_free_slots(tick, capacity, claim):
        yield amend(job, avoided_nodes={claim.node: tick.now_s + tick.config.retry_s})


def _needing_no_claim(tick: Tick, legs: Iterable[Leg]) -> set[str]:
    offered = {job.id for job in tick.jobs.values() if job.is_only_offered}  # these are in Slurm's queue as they are
    return offered | {leg.job_id for leg in legs}


def _withdraw_unwanted(tick: Tick, capacity: Capacity, way: Way, wanted: Mapping[str, Opening]) -> Results:
    dealt_with = way.withdrawn | {change.job_id for change in way.postponed}
    for job_id, place in _standing(capacity).items():
        is_wanted = job_id in wanted and wanted[job_id].place == place
        if not is_wanted and job_id not in dealt_with:
            job = tick.jobs[job_id]
            yield _withdraw(job, f"the job no longer waits for that place ({job.reason})")


def _would_race(capacity: Capacity, ranking: Ranking, seen: Mapping[str, Job], job_id: str, place: Place) -> bool:
    """Whether Slurm would see the claim before the admission, in this tick, of a job that it does not outrank."""
    rivals = (other for other, theirs in capacity.admitted.items() if theirs.gpu_id == place.gpu_id)
    return not all(other in seen and ranking.outranks(seen[job_id], seen[other]) for other in rivals)


def _has_victims(view: View) -> bool:
    return any(job.preemptible and job.place for job in view.snapshot.jobs)


def _may_lack_cpus_or_ram(capacity: Capacity, view: View, shared: SharedNodes) -> bool:
    """Whether any waiting job needs more than a shared node has free."""
    cpus = min((capacity.free_cpus[name] for name in shared.names), default=math.inf)
    ram_mib = min((capacity.free_ram_mib[name] for name in shared.names), default=math.inf)
    return any((job.cpus > cpus or job.ram_mib > ram_mib) and not job.place for job in view.snapshot.jobs)


def _why_it_waits(opening: Opening) -> str:
    other = opening.in_the_way[0].id if opening.in_the_way else ""
    return _WHY[opening.prospect].format(node=opening.place.node, profile=opening.place.profile, other=other)


def _withdraw(job: SlurmJob, why: str) -> Update:
    return admission.regate(job, "withdraw its claim", why, ActionPhase.CLAIMS)
