"""Lets waiting jobs stand in Slurm's own queue, so that Slurm reserves CPUs and RAM for them and preempts for them.

A job with a claim has been admitted to a place, although it cannot start there yet. It still counts as waiting, and the
claim is withdrawn when a plan has a better use for the job or the place. Slurm may start the job at any moment, so a
claim may overlap another job's place only if their `mig` counts together exceed the GPU's.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from slurm_miso.daemon.control.gate import admission
from slurm_miso.daemon.control.moves import protocol
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.slurm_rules import preemption
from slurm_miso.daemon.control.slurm_rules.claim_queue import ClaimQueue
from slurm_miso.daemon.control.slurm_rules.openings import Opening, Prospect
from slurm_miso.daemon.control.slurm_rules.shared_nodes import SharedNodes
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuId, Place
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


class Claims:
    def __init__(self, tick: Tick, capacity: Capacity, snapshot: Snapshot) -> None:
        self._tick, self._capacity, self._snapshot = tick, capacity, snapshot
        self._standing = {job_id: place for claims in capacity.claims.values() for job_id, place in claims.items()}
        self._ranking = Ranking(replace(snapshot, jobs=(*snapshot.jobs, *tick.releasable)), tick.config.rules)
        self._releasable = {job.id for job in tick.releasable}
        self._shared = SharedNodes(tick, capacity)
        self._shared.keep_jobs_in_place()
        self._claimed_gpus = {place.gpu_id for place in self._standing.values()}
        self._withdrawn: set[str] = set()
        self._postponed: list[Change] = []

    def for_policy(self) -> Snapshot:
        """A claim on free slots keeps them, and the job is then placed only if another node can start it."""
        tick, snapshot = self._tick, self._snapshot
        on_free_slots = {
            job_id: place
            for job_id, place in self._standing.items()
            if not tick.slots(place) & self._capacity.held[place.gpu_id] and job_id not in self._releasable
        }
        if not (on_free_slots or tick.immovable):
            return snapshot
        kept: defaultdict[GpuId, int] = defaultdict(int)
        for place in on_free_slots.values():
            kept[place.gpu_id] |= tick.slots(place)

        def shown(job: Job) -> Job:
            if place := on_free_slots.get(job.id):
                nodes = frozenset(tick.models_on) if job.nodes is None else job.nodes
                return replace(job, nodes=nodes - {place.node})
            return replace(job, movable=False) if job.id in tick.immovable else job

        gpus = (replace(gpu, blocked=gpu.blocked | kept[gpu.id]) if gpu.id in kept else gpu for gpu in snapshot.gpus)
        return replace(snapshot, gpus=tuple(gpus), jobs=tuple(map(shown, snapshot.jobs)))

    def make_way(self, changes: Sequence[Change]) -> list[Change]:
        """The changes that can begin now. The others wait a tick, until Slurm shows that their claims have gone."""
        early = self._too_early(changes)
        if not (self._standing or early):
            return list(changes)
        by_id, ready = {change.job_id: change for change in changes}, list[Change]()
        for legs in protocol.by_shared_gpu(protocol.legs_of(self._tick, changes)):
            if any(leg.job_id in early for leg in legs):
                self._postponed.extend(by_id[leg.job_id] for leg in legs)
                continue
            in_the_way = {leg.job_id for leg in legs if leg.job_id in self._standing}
            for leg in legs:
                self._avoid_node_left(leg.job_id, leg.target)
                if leg.source:  # a claim would take the slots that the job leaves
                    in_the_way.update(it for gpu_id in protocol.gpus_of([leg]) for it in self._capacity.claims[gpu_id])
                elif leg.target:
                    in_the_way.update(self._capacity.clashing_claims(leg.target))
            for job_id in sorted(in_the_way):
                self._withdraw(job_id, "the plan has another use for the job or for its place")
            (self._postponed if in_the_way else ready).extend(by_id[leg.job_id] for leg in legs)
        return ready

    def _too_early(self, changes: Sequence[Change]) -> set[str]:
        """The jobs that must let Slurm find out whether a job's end has made a better job eligible."""
        tick = self._tick
        if not (tick.releasable and tick.now_s < tick.last_end_s + _SCHEDULER_PASS_S):
            return set()
        best, changed = min(tick.releasable, key=self._ranking.position), {change.job_id for change in changes}
        starting = (job for job in self._snapshot.jobs if job.id in changed and not job.place)
        return {job.id for job in starting if self._ranking.outranks(best, job)}

    def _avoid_node_left(self, job_id: str, target: Place | None) -> None:
        """A job that Slurm kept waiting on a node is not sent straight back there, if it waits on the next one too."""
        tick, claim = self._tick, self._standing.get(job_id)
        if claim and target and claim.node != target.node and not tick.slots(claim) & self._capacity.held[claim.gpu_id]:
            tick.amend(tick.jobs[job_id], avoided_nodes={claim.node: tick.now_s + tick.config.retry_s})

    def update(self) -> None:
        """Comes after the plan's moves have begun. Its edits go first, so that Slurm sees the better jobs first."""
        tick, earlier = self._tick, len(self._tick.actions)
        has_victims = any(job.preemptible and job.place for job in self._snapshot.jobs)
        if not (self._standing or has_victims or self._ranking.is_exact or self._may_lack_cpus_or_ram()):
            return
        queue = ClaimQueue(tick, self._capacity, self._snapshot, self._ranking, self._shared)
        legs = [*(leg for move in tick.moves for leg in move.legs), *protocol.legs_of(tick, self._postponed)]
        wanted = dict(queue.openings(but_for={leg.job_id for leg in legs}))
        unsettled = protocol.gpus_of([leg for leg in legs if leg.job_id not in self._capacity.admitted])
        unsettled |= self._capacity.clearing
        self._withdrawn |= {change.job_id for change in self._postponed}  # `make_way` has dealt with these
        for job_id, place in self._standing.items():
            if job_id not in wanted or wanted[job_id].place != place:
                self._withdraw(job_id, f"the job no longer waits for that place ({tick.jobs[job_id].reason})")
        for job_id, opening in wanted.items():
            is_settled = opening.place.gpu_id not in unsettled and not self._would_race(job_id, opening.place)
            is_guarded = queue.places.is_guarded(opening.place)
            self._pursue(tick.jobs[job_id], opening, is_settled=is_settled, is_guarded=is_guarded)
        tick.actions[:] = [*tick.actions[earlier:], *tick.actions[:earlier]]

    def keeping_leases(self, plan: Plan) -> Plan:
        """A GPU with a claim looks idle to the plan, but Slurm may start the job on it at any moment."""
        kept = (it for it in plan.lease_changes if it.until_s is not None or it.gpu_id not in self._claimed_gpus)
        return replace(plan, lease_changes=tuple(kept))

    def _would_race(self, job_id: str, place: Place) -> bool:
        """Whether Slurm would see the claim before the admission, in this tick, of a job that it does not outrank."""
        rivals = [other for other, theirs in self._capacity.admitted.items() if theirs.gpu_id == place.gpu_id]
        if not rivals:
            return False
        seen = self._seen
        return not all(other in seen and self._ranking.outranks(seen[job_id], seen[other]) for other in rivals)

    @cached_property
    def _seen(self) -> dict[str, Job]:
        return {job.id: job for job in (*self._snapshot.jobs, *self._tick.releasable)}

    def _may_lack_cpus_or_ram(self) -> bool:
        """Whether any waiting job needs more than a shared node has free."""
        names, capacity = self._shared.names, self._capacity
        cpus = min((capacity.free_cpus[name] for name in names), default=math.inf)
        ram_mib = min((capacity.free_ram_mib[name] for name in names), default=math.inf)
        return any((job.cpus > cpus or job.ram_mib > ram_mib) and not job.place for job in self._snapshot.jobs)

    def _pursue(self, job: SlurmJob, opening: Opening, *, is_settled: bool, is_guarded: bool) -> None:
        tick, place = self._tick, opening.place
        other = opening.in_the_way[0].id if opening.in_the_way else ""
        why = _WHY[opening.prospect].format(node=place.node, profile=place.profile, other=other)
        if job.id in self._releasable:
            why = tick.reasons[job.id]
        if self._standing.get(job.id) == place:
            tick.reasons[job.id] = why
        elif job.id in self._standing or not is_settled or not admission.may_start(tick, job, place.node):
            return
        elif not is_guarded:
            tick.reasons[job.id] = f"job {other} is being preempted for this job"
            preemption.carry_out(tick, self._capacity, job, opening.in_the_way)
        elif not self._capacity.clashing_claims(place):
            tick.reasons[job.id] = why
            self._claimed_gpus.add(place.gpu_id)
            admission.admit(tick, job, place, "its turn came in Slurm's queue", waits_because=why)

    def _withdraw(self, job_id: str, why: str) -> None:
        if job_id not in self._withdrawn:
            self._withdrawn.add(job_id)
            self._tick.actions.append(admission.regate(self._tick.jobs[job_id], "withdraw its claim", why))
