"""Shows the policy the GPUs that we hold and those that we could borrow now, and reads its answer.

The policy thus decides how many GPUs are worth having. What it plans on a free GPU becomes a request for a lease.
"""

from bisect import bisect_left
from collections import defaultdict
from functools import cached_property
from operator import attrgetter

from msgspec.structs import replace

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.plan import Change, Memory, Plan, Policy
from slurm_miso.model.pool import LeaseTerm
from slurm_miso.model.snapshot import Gpu, Job, Snapshot
from slurm_miso.policies.borrowing.forecast import Earmark, Forecast, free_gpu_ids, is_free_gpu
from slurm_miso.policies.borrowing.holdings import FAR_S, LAST, ROUNDING_S, Holdings, Rank
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.queue import rank_and_age
from slurm_miso.policies.validation import check_targets

_NONE: frozenset[GpuId] = frozenset()
_FEW_LENDERS = 4  # so few are listed without asking whether the jobs could use them


class Offer:
    def __init__(self, holdings: Holdings, forecast: Forecast) -> None:
        self.holdings, self.forecast = holdings, forecast
        self.vacated: dict[GpuId, str] = {  # the GPUs that must be emptied now, and why
            gpu_id: f"whole-GPU job {job.id} is waiting for this GPU, so MIG jobs are packed closer"
            for gpu_id, job in forecast.emptied.items()
        }
        for gpu_id, earmark in forecast.earmarks.items():
            if gpu_id not in self.vacated and self._is_expiring(gpu_id, earmark):
                why = f"the GPU's lease is ending, and whole-GPU job {earmark.job.id} is ahead in Slurm's queue"
                self.vacated[gpu_id] = why
        self.gpus = {gpu_id: gpu for gpu_id, gpu in holdings.gpus.items() if gpu_id not in self.vacated}
        self._unlisted_gpus = 0
        if not forecast.emptied:  # packing must not depend on a lease that Slurm may yet refuse
            self._add_free_gpus()
        self._preemptible = frozenset(
            gpu_id for gpu_id, gpu in self.gpus.items() if gpu.lease and gpu.lease.preemptible
        )
        self._earmarked = [
            (gpu_id, earmark.rank, self._usable_until_s(gpu_id, earmark))
            for gpu_id, earmark in forecast.earmarks.items()
            if gpu_id in self.gpus
        ]
        self._earmark_ranks = sorted({earmark.rank for earmark in forecast.earmarks.values()})
        self._ends_s = sorted({until_s for _, _, until_s in self._earmarked})
        self._unmarked: dict[object, frozenset[str] | None] = {}
        self._barred: dict[tuple[int, int, bool, bool], frozenset[GpuId]] = {}

    def _is_expiring(self, gpu_id: GpuId, earmark: Earmark) -> bool:
        holdings, jobs = self.holdings, self.holdings.residents.get(gpu_id)
        if not jobs or (until_s := holdings.leases[gpu_id].until_s) - holdings.pool.notice_s > holdings.now_s + 1e-6:
            return False
        can_be_extended = earmark.at_s >= until_s + 2 * ROUNDING_S or min(map(rank_and_age, jobs)) <= earmark.rank
        return not can_be_extended and gpu_id in holdings.can_be_emptied

    def _add_free_gpus(self) -> None:
        """The fullest nodes come first, so that whole nodes stay free.

        A GPU that a whole-GPU job needs soon is left out. A job that finds no other room asks Slurm for it.
        """
        holdings, pool, earmarks = self.holdings, self.holdings.pool, self.forecast.earmarks
        lenders = [it for it in pool.lenders if it.free_gpus and it.lends_at_once]
        lenders.sort(key=attrgetter("free_gpus"))
        if len(lenders) > _FEW_LENDERS and (enough := self._enough_lenders()) is not None:
            self._unlisted_gpus = sum([it.free_gpus for it in lenders[enough:]])
            del lenders[enough:]
        terms = [LeaseTerm(holdings.now_s + holdings.term_s, preemptible) for preemptible in (False, True)]
        gpus = [
            Gpu(*gpu_id, it.model, lease=terms[it.preemptible])
            for it in lenders
            for gpu_id in free_gpu_ids(it.node, it.free_gpus)
            if gpu_id not in earmarks or earmarks[gpu_id].at_s >= terms[0].until_s
        ]
        if pool.max_leases is not None and len(gpus) > pool.max_leases - len(holdings.leases):
            gpus.sort(key=lambda gpu: gpu.id in earmarks)
            del gpus[max(0, pool.max_leases - len(holdings.leases)) :]
        self.gpus.update({gpu.id: gpu for gpu in gpus})

    def _enough_lenders(self) -> int | None:
        """Where any lender will do, one for each job that could gain from a GPU, and one more. Otherwise None."""
        holdings = self.holdings
        if self.forecast.earmarks or holdings.pool.max_leases is not None or len(holdings.models) > 1:
            return None
        whole = holdings.models[0].whole.name
        wanting = [
            job
            for job in holdings.snapshot.jobs
            if not job.place or (job.movable and (job.place.profile != whole or job.place.shared))
        ]
        if len(wanting) >= len(holdings.pool.lenders) or any(map(self._is_particular, wanting)):
            return None
        return len(wanting) + 1

    def _is_particular(self, job: Job) -> bool:
        return bool(job.barred_gpus) or self.holdings.nodes_that_help(job) is not None

    def _usable_until_s(self, gpu_id: GpuId, earmark: Earmark) -> float:
        """It is finite, so that a pinned job with no time limit never fits."""
        is_new = gpu_id in self.holdings.new_leases
        return min(max(earmark.soonest_s, self.holdings.leases[gpu_id].until_s if is_new else 0.0), FAR_S)

    def barred_gpus(self, job: Job) -> frozenset[GpuId]:
        """The GPUs on which the job would delay a whole-GPU job that is ahead of it, or could be preempted."""
        barred = self._barred_for_other_jobs(job)
        return barred | job.barred_gpus if job.barred_gpus else barred

    def _barred_for_other_jobs(self, job: Job) -> frozenset[GpuId]:
        holdings = self.holdings
        is_pinned = holdings.would_be_pinned(job)
        fears_preemption = not job.resizable and not job.preemptible
        if not self._earmarked:
            return self._preemptible if fears_preemption else _NONE
        # A job that has a slice needs no other, so its rank gives it no right to one.
        rank = LAST if job.place else rank_and_age(job)
        stay_until_s = holdings.now_s + (holdings.run_s(job) if is_pinned else holdings.least_stay_s)
        key = (
            bisect_left(self._earmark_ranks, rank),
            bisect_left(self._ends_s, stay_until_s),
            is_pinned,
            fears_preemption,
        )
        if key not in self._barred:
            barred = {
                gpu_id
                for gpu_id, their_rank, until_s in self._earmarked
                if (is_pinned and is_free_gpu(gpu_id))
                or (their_rank < rank and (until_s < stay_until_s or self._is_for_an_earlier_job(gpu_id, their_rank)))
            }
            self._barred[key] = frozenset(barred | self._preemptible if fears_preemption else barred)
        return self._barred[key]

    def _is_for_an_earlier_job(self, gpu_id: GpuId, their_rank: Rank) -> bool:
        """A lease that went ahead of a whole-GPU job serves the MIG jobs that are ahead of that job too."""
        return gpu_id in self.holdings.new_leases and any(
            rank <= their_rank and (nodes is None or gpu_id[0] in nodes) for nodes, rank in self._first_waiting.items()
        )

    @cached_property
    def _first_waiting(self) -> dict[frozenset[str] | None, Rank]:
        """The best rank of the waiting MIG jobs, by the nodes on which they could use a GPU."""
        queue = sorted(self.holdings.queue, key=rank_and_age, reverse=True)
        return {self.holdings.nodes_that_help(job): rank_and_age(job) for job in queue}

    def nodes_to_ask_for(self, job: Job) -> frozenset[str] | None:
        """A lease cannot promise Slurm an end for a pinned job with no limit, so it must not be backfilled."""
        holdings, nodes = self.holdings, self.holdings.nodes_that_help(job)
        if job.limit_s is not None or not self.forecast.earmarks or not holdings.would_be_pinned(job):
            return nodes
        key = nodes, bisect_left(self._earmark_ranks, rank_and_age(job))
        if key not in self._unmarked:
            earmarked = {
                node for (node, _), earmark in self.forecast.earmarks.items() if earmark.rank < rank_and_age(job)
            }
            every = frozenset(it.node for it in holdings.pool.lenders) if nodes is None else nodes
            self._unmarked[key] = every - earmarked if earmarked else nodes
        return self._unmarked[key]

    def put_to(self, policy: Policy, memory: Memory) -> "Answer":
        """Where a node has the RAM for one job only, the policy may put it on a free GPU beside an empty borrowed one.

        That lease would be given back and asked for again without end, so the policy is asked once more without them.
        """
        snapshot = self._snapshot()
        answer = self._ask(policy, snapshot, memory)
        if not (snapshot.nodes and answer.on_free_gpus):
            return answer
        nodes = {node for node, _ in answer.on_free_gpus}
        passed_over = {gpu.id for gpu in answer.unused if gpu.node in nodes and not is_free_gpu(gpu.id)}
        if not passed_over:
            return answer
        nodes = {node for node, _ in passed_over}
        gpus = tuple(gpu for gpu in snapshot.gpus if not (gpu.node in nodes and is_free_gpu(gpu.id)))
        again = self._ask(policy, replace(snapshot, gpus=gpus), memory)
        return again if any(it.place and it.place.gpu_id in passed_over for it in again.changes) else answer

    def _ask(self, policy: Policy, snapshot: Snapshot, memory: Memory) -> "Answer":
        made = policy.plan(snapshot, memory) if snapshot.gpus and snapshot.jobs else Plan(memory=memory)
        check_targets(snapshot, made)
        return Answer(self, made, snapshot)

    def _snapshot(self) -> Snapshot:
        """Jobs that must leave their GPU appear as waiting. Jobs that can use no GPU do not appear."""
        real = replace(self.holdings.snapshot, unlisted_gpus=self._unlisted_gpus)
        if not (self._earmarked or self._preemptible or self.vacated):
            return replace(real, gpus=tuple(self.gpus.values()))
        jobs = []
        for job in real.jobs:
            if job.place and self.forecast.emptied:
                job = replace(job, keeps_a_slice=True)
            if job.place and job.place.gpu_id in self.vacated:
                job = replace(job, place=None, ends_by_s=None)
            barred = self.barred_gpus(job) if job.movable or not job.place else _NONE
            if job.place or len(barred) < len(self.gpus):
                jobs.append(replace(job, barred_gpus=barred) if barred else job)
        nodes, quotas = dict(real.nodes), dict(real.quotas)
        for gpu_id in self.vacated:
            for job in self.holdings.residents[gpu_id]:
                assert job.place
                if node := nodes.get(gpu_id[0]):
                    nodes[gpu_id[0]] = replace(
                        node, free_cpus=node.free_cpus + job.cpus, free_ram_mib=node.free_ram_mib + job.ram_mib
                    )
                for name in quotas.keys() & job.quotas:
                    quotas[name] += job.place.billed_profile(self.holdings.gpus[gpu_id].model).compute
        return replace(real, gpus=tuple(self.gpus.values()), jobs=tuple(jobs), nodes=nodes, quotas=quotas)


class Answer:
    """The policy's plan, divided into what can be done now and what must wait for a lease."""

    def __init__(self, offer: Offer, plan: Plan, shown: Snapshot) -> None:
        self.offer, self.holdings, self.plan = offer, offer.holdings, plan
        self.shown = {job.id: job for job in shown.jobs}
        leaving = {job.id: job for gpu_id in offer.vacated for job in self.holdings.residents[gpu_id]}
        self.wishes = {it.job_id: it for it in plan.changes}
        self.jobs = {**{job_id: self.shown[job_id] for job_id in self.wishes}, **leaving}  # with their true places
        self.on_free_gpus: defaultdict[GpuId, list[Job]] = defaultdict(list)
        for job_id, wish in self.wishes.items():
            if wish.place and is_free_gpu(wish.place.gpu_id):
                self.on_free_gpus[wish.place.gpu_id].append(self.shown[job_id])
        changes = self._possible_now()
        for job_id, job in leaving.items():
            assert job.place
            target = changes[job_id].place if job_id in changes else None
            changes[job_id] = Change(job_id, target, offer.vacated[job.place.gpu_id])
        self.changes = tuple(changes.values())
        self.targets = {job_id: change.place for job_id, change in changes.items()}

    def _possible_now(self) -> dict[str, Change]:
        """A change that is put off also puts off the changes that would use the slots which it frees."""
        kept = dict(self.wishes)
        put_off = [job_id for job_id, wish in kept.items() if not self._is_possible(wish)]
        if not put_off:
            return kept
        while put_off:
            touched = set()
            for job_id in put_off:
                touched |= self._gpus_of(kept.pop(job_id))
            put_off = [
                job_id
                for job_id, wish in kept.items()
                if touched & self._gpus_of(wish) and not self._stands_alone(wish)
            ]
        steps = [(self.jobs[job_id], wish.place) for job_id, wish in kept.items()]
        return {} if steps and PlanBuilder(self.holdings.snapshot).exceeds_limits(steps) else kept

    def _is_possible(self, wish: Change) -> bool:
        job, place = self.shown[wish.job_id], wish.place
        if not place or (job.place and job.place.gpu_id == place.gpu_id):
            return True
        return not is_free_gpu(place.gpu_id) and place.gpu_id not in job.barred_gpus

    def _gpus_of(self, wish: Change) -> set[GpuId]:
        return {place.gpu_id for place in (self.shown[wish.job_id].place, wish.place) if place}

    def _stands_alone(self, wish: Change) -> bool:
        """Whether it is a start in slots that are free already."""
        if self.shown[wish.job_id].place or not wish.place or wish.place.shared:
            return False
        model = self.offer.gpus[wish.place.gpu_id].model
        held = (job.place.slots(model) for job in self.holdings.residents[wish.place.gpu_id] if job.place)
        return not any(slots & wish.place.slots(model) for slots in held)

    def wished_place(self, job: Job) -> Place | None:
        if job.id in self.wishes:
            return self.wishes[job.id].place
        return None if job.place and job.place.gpu_id in self.offer.vacated else job.place

    def has_room_for_all(self) -> bool:
        """Whether packing takes no job's slice away, and lets no whole-GPU job overtake a waiting MIG job."""
        if any(job.place and not self.targets.get(job_id, job.place) for job_id, job in self.jobs.items()):
            return False
        last = rank_and_age(self.offer.forecast.packed_for[-1])
        waiting = (job for job in self.holdings.queue if not self.targets.get(job.id))
        return not any(
            rank_and_age(job) <= last and self.holdings.nodes_that_help(job) != frozenset() for job in waiting
        )

    @cached_property
    def residents(self) -> dict[GpuId, list[Job]]:
        """Each GPU's jobs, once `changes` are carried out."""
        after = defaultdict(list, self.holdings.residents)
        for job_id, target in self.targets.items():
            job = self.jobs[job_id]
            if job.place:
                after[job.place.gpu_id] = [other for other in after[job.place.gpu_id] if other.id != job_id]
            if target:
                after[target.gpu_id] = [*after[target.gpu_id], job]
        return after

    @cached_property
    def unused(self) -> list[Gpu]:
        """The GPUs, borrowed or free, that the policy could have used and left empty."""
        wished = {wish.place.gpu_id for wish in self.wishes.values() if wish.place}
        return [
            gpu
            for gpu_id, gpu in self.offer.gpus.items()
            if gpu.lease and gpu.open and not gpu.blocked and gpu_id not in wished and not self.residents.get(gpu_id)
        ]

    @cached_property
    def unserved(self) -> list[Job]:
        """The jobs that get no slice even on the free GPUs, in Slurm's order."""
        evicted = [job for job in self.jobs.values() if job.place and not self.targets.get(job.id, job.place)]
        jobs = [job for job in (*self.holdings.queue, *evicted) if not self.wished_place(job)]
        return sorted(jobs, key=rank_and_age)
