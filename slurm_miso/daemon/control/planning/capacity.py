"""The slots, CPUs and RAM that are in use on each GPU and node.

Slots count as free only once the node's report says so.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId, GpuModel, Place
from slurm_miso.model.ledger import Leg, gpus_of


@dataclass(frozen=True)
class Capacity:
    """Read-only. A step that uses some of it returns a new one."""

    tick: Tick  # only for what was observed
    threads: int  # of a core
    node_cpus: int
    free_cpus: Counter[str]
    free_ram_mib: Counter[str]
    held: Counter[GpuId]  # a mask of the slots of running and admitted jobs
    blocked: Counter[GpuId]  # a mask of the slots of foreign, stuck and leftover slices
    holders: Mapping[GpuId, Sequence[tuple[Place, int]]]  # each held place, and its user
    claims: Mapping[GpuId, Mapping[str, Place]]  # by job id
    clearing: Set[GpuId]  # the GPUs on which an epilog is removing a slice
    doubled: Set[GpuId]  # the GPUs on which a claim has started in the place of an admitted job
    admitted: Mapping[str, Place]  # the jobs admitted in this tick

    @classmethod
    def observe(cls, tick: Tick) -> "Capacity":
        held, blocked = Counter[GpuId](), _slots_without_a_job(tick)
        holders: defaultdict[GpuId, list[tuple[Place, int]]] = defaultdict(list)
        claims: defaultdict[GpuId, dict[str, Place]] = defaultdict(dict)
        clearing, doubled, starting = set(), set(), []
        for job in tick.jobs.values():
            if place := job.place:
                gpu_id, slots = place.gpu_id, tick.slots(place)
                if slots & held[gpu_id] and not place.shared:
                    doubled.add(gpu_id)
                held[gpu_id] |= slots
                holders[gpu_id].append((place, job.uid))
                if job.state is State.PENDING:
                    starting.append((job, place.node))
            elif place := job.claim:
                claims[place.gpu_id][job.id] = place
            elif job.state is State.COMPLETING and job.ticket.assignment:
                place = job.ticket.assignment.place
                clearing.add(place.gpu_id)
                blocked[place.gpu_id] |= tick.slots(place)
        nodes = tick.input.cluster.nodes.values()
        ours = [node for node in nodes if node.name in tick.models_on]
        as_slurm_counts = cls(
            tick=tick,
            threads=max((node.threads for node in ours), default=1),
            node_cpus=min((node.cpus for node in ours), default=1),
            free_cpus=Counter({node.name: node.free_cpus for node in nodes}),
            free_ram_mib=Counter({node.name: node.free_ram_mib for node in nodes}),
            held=held,
            blocked=blocked,
            holders=dict(holders),
            claims=dict(claims),
            clearing=clearing,
            doubled=doubled,
            admitted={},
        )
        return as_slurm_counts._charged(starting)

    def with_admission(self, job: SlurmJob, place: Place) -> "Capacity":
        held = self.held.copy()
        held[place.gpu_id] |= self.tick.slots(place)
        neighbours = self.holders.get(place.gpu_id, ())
        return replace(
            self._charged([(job, place.node)]),
            held=held,
            holders={**self.holders, place.gpu_id: [*neighbours, (place, job.uid)]},
            admitted={**self.admitted, job.id: place},
        )

    def with_room_kept_for(self, legs: Iterable[Leg]) -> "Capacity":
        """Less the CPUs and RAM that jobs in a move will need on their new nodes."""
        coming = []
        for leg in legs:
            job = self.tick.jobs.get(leg.job_id)
            if not job or not leg.target or job.id in self.admitted:
                continue
            if not job.place or job.place.node != leg.target.node:
                coming.append((job, leg.target.node))
        return self._charged(coming)

    def _charged(self, jobs_and_nodes: Iterable[tuple[SlurmJob, str]]) -> "Capacity":
        free_cpus, free_ram_mib = self.free_cpus.copy(), self.free_ram_mib.copy()
        for job, node in jobs_and_nodes:
            free_cpus[node] -= self.cpus(job)
            free_ram_mib[node] -= job.ram_mib
        return replace(self, free_cpus=free_cpus, free_ram_mib=free_ram_mib)

    def cpus(self, job: SlurmJob) -> int:
        """The CPUs that the job will be allocated. Slurm allocates whole cores."""
        return self.node_cpus if job.exclusive else -(-job.cpus // self.threads) * self.threads

    def occupied_gpus(self, legs: Iterable[Leg]) -> set[GpuId]:
        """The GPUs that jobs hold, are leaving or are moving to."""
        return {*self.holders, *self.clearing, *gpus_of(legs)}

    def has_free_slot(self, gpu_id: GpuId, model: GpuModel) -> bool:
        smallest, taken = model.profiles[0], self.held[gpu_id] | self.blocked[gpu_id]
        return any(not smallest.mask(start) & taken for start in smallest.starts)

    def has_room_for(self, job: SlurmJob, place: Place) -> bool:
        """Whether the place, and the CPUs and RAM that go with it, are free now."""
        slots, neighbours = self.tick.slots(place), self.holders.get(place.gpu_id, ())
        joins = any(other.can_share_with(place) and uid == job.uid for other, uid in neighbours)
        taken = (0 if joins else self.held[place.gpu_id]) | self.blocked[place.gpu_id]
        if not slots or slots & taken or self.clashing_claims(place):
            return False
        return self.cpus(job) <= self.free_cpus[place.node] and job.ram_mib <= self.free_ram_mib[place.node]

    def are_exclusive(self, place: Place, other: Place) -> bool:
        """Whether Slurm never runs jobs in two places of one GPU at once, as their `mig` counts exceed the GPU's."""
        model, node = self.tick.model_of(place), self.tick.input.cluster.nodes.get(place.node)
        if not (model and node and node.mig_type(place.gpu) and self.tick.model_of(other)):
            return False
        counts = place.billed_profile(model).compute + other.billed_profile(model).compute
        return counts > model.whole.compute + int(node.has_spare_tokens)

    def claims_on(self, gpu_id: GpuId) -> Mapping[str, Place]:
        return self.claims.get(gpu_id, {})

    def clashing_claims(self, place: Place) -> list[str]:
        """The jobs that Slurm could start in these slots while another job has them."""
        slots, claims = self.tick.slots(place), self.claims_on(place.gpu_id).items()
        return [job_id for job_id, it in claims if self.tick.slots(it) & slots and not self.are_exclusive(place, it)]


def _slots_without_a_job(tick: Tick) -> Counter[GpuId]:
    masks = Counter[GpuId]()
    for gpu_id, gpu in tick.gpus.items():
        node = tick.input.cluster.nodes.get(gpu_id[0])
        for found in gpu.slices:
            # Our slices do not survive a power cycle, and a sleeping node cannot report that they are gone.
            if found.job_id and node and node.asleep:
                continue
            owner = tick.jobs.get(found.job_id or "")
            if not (owner and owner.place and owner.run == found.run):
                masks[gpu_id] |= found.mask
    return masks
