"""The slots, CPUs and RAM that are in use on each GPU and node.

Slots count as free only once the node's report says so.
"""

from collections import Counter, defaultdict
from functools import cached_property

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import GpuId, GpuModel, Place


class Capacity:
    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        nodes = tick.input.cluster.nodes.values()
        self._threads = max((node.threads for node in nodes if node.name in tick.models_on), default=1)
        self._whole_node = min((node.cpus for node in nodes if node.name in tick.models_on), default=1)
        self.free_cpus = defaultdict(int, {node.name: node.free_cpus for node in nodes})
        self.free_ram_mib = defaultdict(int, {node.name: node.free_ram_mib for node in nodes})
        self.held: defaultdict[GpuId, int] = defaultdict(int)  # the slots of running and admitted jobs
        self.blocked: defaultdict[GpuId, int] = defaultdict(int)  # the slots of foreign, stuck and leftover slices
        self.clearing: set[GpuId] = set()  # the GPUs on which an epilog is removing a slice
        self.admitted: dict[str, Place] = {}  # the jobs admitted in this tick
        self.holders: defaultdict[GpuId, list[tuple[Place, int]]] = defaultdict(list)  # each held place, and its user
        self.doubled: set[GpuId] = set()  # the GPUs on which a claim has started in the place of an admitted job
        self.claims: defaultdict[GpuId, dict[str, Place]] = defaultdict(dict)  # by job id

        for job in tick.jobs.values():
            if place := job.place:
                self._hold(job, place)
                if job.state is State.PENDING:
                    self.charge(job, place.node)
            elif place := job.claim:
                self.claims[place.gpu_id][job.id] = place
            elif job.state is State.COMPLETING and job.ticket.assignment:
                place = job.ticket.assignment.place
                self.clearing.add(place.gpu_id)
                self.blocked[place.gpu_id] |= tick.slots(place)
        for gpu_id, gpu in tick.gpus.items():
            node = tick.input.cluster.nodes.get(gpu_id[0])
            is_off = bool(node and node.asleep)
            # Our slices do not survive a power cycle, and a sleeping node cannot report that they are gone.
            for found in (it for it in gpu.slices if not (is_off and it.job_id)):
                owner = tick.jobs.get(found.job_id or "")
                if not (owner and owner.place and owner.run == found.run):
                    self.blocked[gpu_id] |= found.mask

    def _hold(self, job: SlurmJob, place: Place) -> None:
        slots = self._tick.slots(place)
        if slots & self.held[place.gpu_id] and not place.shared:
            self.doubled.add(place.gpu_id)
        self.held[place.gpu_id] |= slots
        self.holders[place.gpu_id].append((place, job.uid))

    def cpus(self, job: SlurmJob) -> int:
        """The CPUs that the job will be allocated. Slurm allocates whole cores."""
        return self._whole_node if job.exclusive else -(-job.cpus // self._threads) * self._threads

    def has_free_slot(self, gpu_id: GpuId, model: GpuModel) -> bool:
        smallest, taken = model.profiles[0], self.held[gpu_id] | self.blocked[gpu_id]
        return any(not smallest.mask(start) & taken for start in smallest.starts)

    def are_exclusive(self, place: Place, other: Place) -> bool:
        """Whether Slurm never runs jobs in two places of one GPU at once, as their `mig` counts exceed the GPU's."""
        model, node = self._tick.model_of(place), self._tick.input.cluster.nodes.get(place.node)
        if not (model and node and self._tick.model_of(other)):
            return False
        has_own_count = bool(node.mig_type(place.gpu)) or self._gpus_on[place.node] == 1
        counts = place.billed_profile(model).compute + other.billed_profile(model).compute
        return has_own_count and counts > model.whole.compute + node.has_spare_tokens

    def clashing_claims(self, place: Place) -> list[str]:
        """The jobs that Slurm could start in these slots while another job has them."""
        slots, claims = self._tick.slots(place), self.claims[place.gpu_id].items()
        return [job_id for job_id, it in claims if self._tick.slots(it) & slots and not self.are_exclusive(place, it)]

    @cached_property
    def _gpus_on(self) -> Counter[str]:
        return Counter(node for node, _ in self._tick.config.managed)

    def charge(self, job: SlurmJob, node: str) -> None:
        self.free_cpus[node] -= self.cpus(job)
        self.free_ram_mib[node] -= job.ram_mib

    def claim(self, job: SlurmJob, place: Place) -> bool:
        """Take the place for the job, if it and the CPUs and RAM that go with it are free now."""
        slots = self._tick.slots(place)
        joins = any(other.can_share_with(place) and uid == job.uid for other, uid in self.holders[place.gpu_id])
        taken = (0 if joins else self.held[place.gpu_id]) | self.blocked[place.gpu_id]
        fits = self.cpus(job) <= self.free_cpus[place.node] and job.ram_mib <= self.free_ram_mib[place.node]
        if not slots or slots & taken or not fits or job.claim or self.clashing_claims(place):
            return False
        self._hold(job, place)
        self.charge(job, place.node)
        self.admitted[job.id] = place
        return True
