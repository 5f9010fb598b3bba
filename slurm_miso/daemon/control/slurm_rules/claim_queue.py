"""Chooses, in Slurm's order, the waiting jobs that need a claim or a preemption, and the place of each."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import chain

from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.planning.view import View
from slurm_miso.daemon.control.slurm_rules.openings import Opening, Openings, Prospect
from slurm_miso.daemon.control.slurm_rules.shared_nodes import SharedNodes
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.precedence import RankedJob
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.order.forecast import request_of
from slurm_miso.policies.order.ranking import Ranking

_MAX_ON_A_GPU = 16
_MAX_STEPS = 10_000  # nodes and places looked at in a tick; after that, jobs only keep the claims that they have


class ClaimQueue:
    def __init__(self, tick: Tick, capacity: Capacity, view: View, ranking: Ranking, shared: SharedNodes) -> None:
        snapshot, self._releasable = view.snapshot, view.releasable
        self._tick, self._capacity, self._snapshot = tick, capacity, snapshot
        self._ranking, self._shared, self._precedence = ranking, shared, tick.input.cluster.precedence
        self.places = Openings(tick, capacity, snapshot)
        self._claimed_nodes = {node for node, _ in capacity.claims}
        self._lowest_priority = min((job.priority for job in snapshot.jobs), default=1)
        self._quotas, self._steps = dict(snapshot.quotas), 0
        self._has_victims = any(job.preemptible and job.place for job in snapshot.jobs)
        self._chosen: defaultdict[GpuId, list[Opening]] = defaultdict(list)
        self._not_yet_eligible = Counter[GpuId]()
        # The first job that waits for each set of nodes, by the GPU of its claim.
        self._ahead: dict[tuple[frozenset[str] | None, GpuId | None], Job] = {}
        self._maybe_ahead = dict(self._ahead)  # the same, among the jobs that Slurm holds back

    def openings(self, but_for: Collection[str]) -> Iterator[tuple[str, Opening]]:
        tick, fruitless = self._tick, set[object]()
        releasable = {job.id for job in self._releasable}
        waiting = (job for job in (*self._snapshot.jobs, *self._releasable) if not job.place and job.id not in but_for)
        for seen in sorted(waiting, key=self._ranking.position):
            job = tick.jobs[seen.id]
            kind = request_of(seen), job.partitions, job.qos, seen.resizable, seen.id in releasable
            if (kind in fruitless or self._steps > _MAX_STEPS) and not job.claim:
                continue
            opening = self._behind_a_job(job, seen) if seen.id in releasable else self._take_turn(job, seen)
            if not opening:
                fruitless.add(kind)
            elif opening.prospect or job.claim or self._is_kept_from_the_planner(opening.place):
                yield seen.id, opening

    def _take_turn(self, job: SlurmJob, seen: Job) -> Opening | None:
        least = self.places.offered.least_compute(seen.floor)
        if not least:
            return None
        if short := {name for name in seen.quotas if self._quotas.get(name, least) < least}:
            # In exact order the job may be next, once a job of its own has ended.
            if self._ranking.is_exact and any(short.intersection(it.quotas) for it in self._snapshot.jobs):
                self._ahead.setdefault((seen.nodes, None), seen)
            return None
        usable = (it for it in self._candidates(job, seen) if self._is_needed(job, seen, it))
        opening = min(usable, key=lambda it: (it.prospect, it.place != job.claim, it.cost, it.place), default=None)
        self._ahead.setdefault((seen.nodes, opening.place.gpu_id if opening else None), seen)
        if opening:
            self._chosen[opening.place.gpu_id].append(opening)
            self._quotas |= {name: self._quotas[name] - least for name in seen.quotas if name in self._quotas}
        return opening

    def _behind_a_job(self, job: SlurmJob, seen: Job) -> Opening | None:
        """Slurm may release the job at any moment, and it must not then find its turn taken by another claim.

        A job under a limit on gres/gpu gets no such claim, as Slurm does not count slices against that.
        """
        has_choice = sum(seen.nodes is None or node in seen.nodes for node, _ in self.places.gpus) > 1
        self._steps += len(self.places.gpus) // 10
        opening = None if job.gpu_quotas else self._best_for_later(job, seen, has_choice=has_choice)
        if opening:
            self._not_yet_eligible[opening.place.gpu_id] += 1
            self._chosen[opening.place.gpu_id].append(opening)
        if has_choice or job.gpu_quotas:
            self._maybe_ahead.setdefault((seen.nodes, opening.place.gpu_id if opening else None), seen)
        return opening

    def _best_for_later(self, job: SlurmJob, seen: Job, *, has_choice: bool) -> Opening | None:
        """The job must not preempt on its release, if another GPU may be free by then."""
        usable = (
            it._replace(prospect=Prospect.TENANTS)
            for it in self._candidates(job, seen)
            if not (gpu := self.places.gpus[it.place.gpu_id]).lease
            if not (has_choice and self._could_preempt_on(job, gpu.node))
            if it.in_the_way or it.place == job.claim or it.place.is_whole_gpu(gpu.model)
            if self.places.is_guarded(it.place) and not self._would_pass(seen, it.place, is_ahead_of_time=True)
            if self._not_yet_eligible[it.place.gpu_id] < _MAX_ON_A_GPU // 2
        )
        return min(usable, key=lambda it: (it.place != job.claim, it.place), default=None)

    def _candidates(self, job: SlurmJob, seen: Job) -> Iterator[Opening]:
        """The openings that can stand beside those of the better jobs."""
        for opening in self._openings_of(job, seen):
            place, slots = opening.place, self._tick.slots(opening.place)
            if opening.prospect is Prospect.TENANTS and self._could_preempt_on(job, place.node):
                continue
            before = self._chosen[place.gpu_id]
            overlapping = [it for it in before if self._tick.slots(it.place) & slots]
            if len(before) < _MAX_ON_A_GPU and all(self._capacity.are_exclusive(place, it.place) for it in overlapping):
                is_taken = any(it.preempts or not it.prospect for it in overlapping)
                yield opening._replace(prospect=Prospect.TENANTS) if is_taken else opening

    def _openings_of(self, job: SlurmJob, seen: Job) -> Iterator[Opening]:
        # A job that may preempt must see every node, as it preempts nothing while a slice is free for it.
        may_preempt = self._has_victims and self._precedence.preempts_any(job)
        nodes = set(self.places.nodes) if self._steps <= _MAX_STEPS else set()
        if seen.nodes is not None:
            nodes &= seen.nodes
        if not may_preempt:
            nodes = self._not_awaited_by_better_jobs(seen, nodes)
        self._steps += 1 + len(nodes)
        sees_all = self._ranking.is_exact or may_preempt
        for node in nodes:
            if sees_all or node in self._claimed_nodes or self._needs_its_turn(job, seen, node):
                found = list(self.places.on(node, job, seen))
                self._steps += len(found)
                yield from found
        place, model = job.claim, self._tick.model_of(job.claim)
        is_allowed = place and (seen.nodes is None or place.node in seen.nodes)
        if place and model and is_allowed and seen.floor.admits(model, place.billed_profile(model)):
            yield from filter(None, [self.places.at(place, job, seen)])

    def _not_awaited_by_better_jobs(self, seen: Job, nodes: set[str]) -> set[str]:
        """The node of a better job's own claim stays, since Slurm keeps the order among the claims on a GPU."""
        for (theirs, gpu_id), other in self._ahead.items():
            if self._ranking.outranks(other, seen):
                awaited = nodes if theirs is None else theirs
                nodes = nodes - (awaited - {gpu_id[0]} if gpu_id else awaited)
        return nodes

    def _could_preempt_on(self, job: SlurmJob, node: str) -> bool:
        """Slurm preempts needlessly for a job that requires a node on which an epilog runs, as the tenant's will."""
        if not self._precedence.preempts_any(job):
            return False
        cluster, others = self._tick.input.cluster, list[RankedJob](self.places.tenants_on(node))
        if node in self._shared.names:
            others += (
                it for it in cluster.plain_running if not cluster.nodes[node].partitions.isdisjoint(it.partitions)
            )
        return any(
            self._precedence.preempt_mode(it.partitions, it.qos)
            and self._precedence.may_preempt(job.partitions, job.qos, it)
            for it in others
        )

    def _is_needed(self, job: SlurmJob, seen: Job, opening: Opening) -> bool:
        place, is_guarded = opening.place, self.places.is_guarded(opening.place)
        if opening.preempts:
            return is_guarded or place != job.claim
        if not is_guarded or self._would_pass(seen, place, is_ahead_of_time=opening.prospect is Prospect.TENANTS):
            return False
        if self._ranking.is_exact or not opening.prospect or (place == job.claim and not opening.in_the_way):
            return True
        return self._needs_its_turn(job, seen, place.node)

    def _needs_its_turn(self, job: SlurmJob, seen: Job, node: str) -> bool:
        """Whether jobs without slices could keep the job from the node's CPUs and RAM, against Slurm's order."""
        if node not in self._shared.names or not self.places.lacks_cpus_or_ram(job, node):
            return False
        partitions = self._tick.input.cluster.nodes[node].partitions
        return (
            node in self._shared.wanted
            or self._ranking.is_overdue(seen)
            or self._precedence.preempts_any(job)
            or any(self._precedence.tier((name,)) < job.tier for name in partitions)
            or seen.priority * (1 - self._tick.config.priority_margin) > self._lowest_priority
        )

    def _is_kept_from_the_planner(self, place: Place) -> bool:
        """Whether another job's claim keeps these free slots out of the plan."""
        slots = self._tick.slots(place)
        return any(self._tick.slots(it) & slots for it in self._capacity.claims_on(place.gpu_id).values())

    def _would_pass(self, seen: Job, place: Place, *, is_ahead_of_time: bool) -> bool:
        """Slurm keeps the order only among the claims on one GPU. It does not know that a job could use another."""
        ahead = chain(self._ahead.items(), self._maybe_ahead.items()) if is_ahead_of_time else self._ahead.items()
        return any(
            gpu_id != place.gpu_id and (nodes is None or place.node in nodes) and self._ranking.outranks(other, seen)
            for (nodes, gpu_id), other in ahead
        )
