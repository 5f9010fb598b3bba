"""The facts about borrowed GPUs and their jobs that every step of a plan uses."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import starmap

from slurm_miso.model.geometry import GpuId, GpuModel, Profile, gpu_key
from slurm_miso.model.plan import Memory, Rules
from slurm_miso.model.pool import LeaseChange, Lender, Pool
from slurm_miso.model.snapshot import Floor, Job, Snapshot
from slurm_miso.policies.definition import SizesOf
from slurm_miso.policies.growth import last_restart
from slurm_miso.policies.queue import OfferedSizes, run_limit_s

MEMORY_KEY = "borrowing"
FAR_S = 1e18  # stands for infinity, which JSON cannot hold
_DUE_SHARE = 1 / 3  # of a GPU; that is a 2g slice, and on less most jobs lose over half of their speed
ROUNDING_S = 60.0  # Slurm's time limits are whole minutes

Rank = tuple[float, float, float, float]  # see `queue.rank_and_age`; lower goes first
LAST: Rank = (math.inf, 0, 0, 0)


class Holdings:
    def __init__(self, snapshot: Snapshot, pool: Pool, rules: Rules, memory: Memory, sizes: SizesOf) -> None:
        self.snapshot, self.pool, self.rules, self.now_s = snapshot, pool, rules, snapshot.now_s
        self.gpus = {(gpu.node, gpu.index): gpu for gpu in snapshot.gpus}
        self.leases = {gpu_id: gpu.lease for gpu_id, gpu in self.gpus.items() if gpu.lease}
        self.residents: defaultdict[GpuId, list[Job]] = defaultdict(list)
        self.with_pinned_jobs: set[GpuId] = set()
        self.queue: list[Job] = []
        for job in snapshot.jobs:
            if job.place:
                self.residents[job.place.node, job.place.gpu].append(job)
                if self.is_pinned(job):
                    self.with_pinned_jobs.add(job.place.gpu_id)
            else:
                self.queue.append(job)
        self.models = list(dict.fromkeys([it.model for it in pool.lenders] + [gpu.model for gpu in snapshot.gpus]))
        self._offered = OfferedSizes(self.models, lambda model: sizes(model, rules))
        self.preemptible_nodes = {it.node for it in pool.lenders if it.preemptible}
        # A stay shorter than this is not worth a start.
        self.least_stay_s = pool.notice_s + min(rules.horizon_s, rules.lease_s / 4)
        self.term_s = max(rules.lease_s, 2 * self.least_stay_s)
        remembered = memory.get(MEMORY_KEY, {})
        known = remembered.get("lease_ends_s", {})
        # When packing last failed, and the room that the jobs' due shares would then have left.
        self.failed_packing: list[float] = remembered.get("failed_packing", [])
        if self.failed_packing and not 0 <= self.now_s - self.failed_packing[0] < self.term_s / 4:
            self.failed_packing = []
        # Slurm has just started these leases, so their time is ours to use whatever our own forecast says.
        self.new_leases = {
            gpu_id
            for gpu_id, lease in self.leases.items()
            if not self.residents[gpu_id]
            and min(lease.until_s, FAR_S) > known.get(gpu_key(gpu_id), -math.inf) + ROUNDING_S
        }
        self._shares: dict[Floor, float] = {}
        self._helpful: dict[object, frozenset[str] | None] = {}

    def memory(self, changes: Iterable[LeaseChange]) -> Memory:
        ends_s = {
            gpu_id: lease.until_s
            for gpu_id, lease in self.leases.items()
            if self.gpus[gpu_id].open or gpu_id not in self.new_leases
        }
        ends_s |= {change.gpu_id: change.until_s for change in changes if change.until_s}
        kept = {gpu_key(gpu_id): min(end_s, FAR_S) for gpu_id, end_s in ends_s.items()}
        return {MEMORY_KEY: {"lease_ends_s": kept, "failed_packing": self.failed_packing}} if kept else {}

    def is_pinned(self, job: Job) -> bool:
        """Whether the job must be left on its slice until it ends. One with a deadline cannot be sent back to wait."""
        return not job.resizable or job.restarts >= self.rules.max_restarts or job.finish_by_s is not None

    def would_be_pinned(self, job: Job) -> bool:
        """The same, for the slice that the job gets next."""
        restarts_by_then = job.restarts + 1 if job.started else job.restarts
        return self.is_pinned(job) or restarts_by_then >= self.rules.max_restarts

    @cached_property
    def can_be_emptied(self) -> set[GpuId]:
        """The borrowed GPUs whose jobs could all be moved now."""
        return {
            gpu_id
            for gpu_id in self.leases.keys() - self.with_pinned_jobs
            if self.gpus[gpu_id].open and all(job.movable for job in self.residents[gpu_id])
        }

    @cached_property
    def can_be_packed(self) -> set[GpuId]:
        """Of those, the GPUs on which no job would spend its last restart."""
        last = last_restart(self.rules)
        return {it for it in self.can_be_emptied if all(job.restarts < last for job in self.residents[it])}

    def smallest(self, job: Job) -> dict[GpuModel, Profile]:
        """The job's smallest slice on each model that can hold it."""
        return self._offered.smallest(job.floor)

    def least_share(self, job: Job) -> float:
        """The fraction of a GPU that the job's smallest slice takes from other jobs."""
        if job.floor not in self._shares:
            self._shares[job.floor] = min(starmap(share_taken, self.smallest(job).items()), default=1.0)
        return self._shares[job.floor]

    def due_share(self, job: Job) -> float:
        """What the job counts for against whole-GPU jobs. That it could run on less must not cost it its room."""
        return max(self.least_share(job), _DUE_SHARE) if job.resizable else self.least_share(job)

    @cached_property
    def due_load(self) -> float:
        """The GPUs that the running jobs would fill, if those that can be moved had their due shares."""
        load, last = 0.0, last_restart(self.rules)
        for gpu_id, jobs in self.residents.items():
            for job in jobs:
                assert job.place
                if job.movable and job.resizable and job.restarts < last:
                    load += self.due_share(job)
                else:
                    load += share_taken(self.gpus[gpu_id].model, job.place.billed_profile(self.gpus[gpu_id].model))
        return load

    def run_s(self, job: Job) -> float:
        """The longest that a lease may have to last for this job, on any size that the job may get."""
        longest_s = run_limit_s(job, self._offered.least_share(job.floor)) if self.smallest(job) else math.inf
        return longest_s + self.pool.notice_s + ROUNDING_S

    def lease_limit_s(self, job: Job) -> float:
        """The limit of a new lease for a waiting job. A short job gets a short lease, which Slurm can backfill."""
        run_s = self.run_s(job) + ROUNDING_S
        if run_s == math.inf or (run_s > self.term_s and not self.would_be_pinned(job)):
            return self.term_s
        return max(run_s, self.least_stay_s + ROUNDING_S)

    def is_over_quota(self, job: Job) -> bool:
        if job.place or not job.quotas:
            return False
        least = self._offered.least_compute(job.floor)
        return any(self.snapshot.quotas.get(name, least) < least for name in job.quotas)

    @cached_property
    def are_all_leases_preemptible(self) -> bool:
        return bool(self.pool.lenders) and all(it.node in self.preemptible_nodes for it in self.pool.lenders)

    def nodes_that_help(self, job: Job) -> frozenset[str] | None:
        """The nodes on which another GPU would let the job run. None is all of the pool's."""
        if self.is_over_quota(job):
            return frozenset()
        if job.nodes is None and not self._nodes_differ and len(self.smallest(job)) == len(self.models):
            return None
        kind = (
            job.floor,
            job.nodes,
            job.resizable or job.preemptible,
            job.cpus,
            job.ram_mib,
            job.place and job.place.node,
        )
        if kind not in self._helpful:
            models = self.smallest(job)
            nodes = frozenset(it.node for it in self.pool.lenders if it.model in models and self._suits(job, it))
            self._helpful[kind] = None if nodes and len(nodes) == len(self.pool.lenders) else nodes
        return self._helpful[kind]

    @cached_property
    def _nodes_differ(self) -> bool:
        """Whether anything but its model can make a lender unfit for a job that may run anywhere."""
        return bool(self.snapshot.nodes or self.preemptible_nodes or not self.pool.lenders)

    def _suits(self, job: Job, lender: Lender) -> bool:
        if job.nodes is not None and lender.node not in job.nodes:
            return False
        if lender.node in self.preemptible_nodes and not (job.resizable or job.preemptible):
            return False
        node = self.snapshot.nodes.get(lender.node)
        # Where no GPU is free, the job that frees one will free CPUs and RAM too.
        if not node or (job.place and job.place.node == lender.node):
            return True
        has_idle_gpu = lender.free_gpus or lender.node in self._nodes_with_empty_leases
        return not has_idle_gpu or (job.cpus <= max(0, node.free_cpus) and job.ram_mib <= max(0, node.free_ram_mib))

    @cached_property
    def _nodes_with_empty_leases(self) -> set[str]:
        return {gpu_id[0] for gpu_id in self.leases if not self.residents[gpu_id]}


def share_taken(model: GpuModel, profile: Profile) -> float:
    return 1 / profile.max_count if profile.max_count > 1 else profile.slots / model.whole.slots
