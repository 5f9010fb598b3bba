"""Prevents starvation (promise P7): reserves slots for an overdue job that cannot start even if others are evicted."""

from collections import defaultdict
from collections.abc import Iterator

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.snapshot import Gpu, Job
from slurm_miso.policies.adaptive.scoring import Scores
from slurm_miso.policies.builder import PlanBuilder


def reserve(attempt: PlanBuilder, scores: Scores) -> tuple[dict[GpuId, int], dict[str, GpuId]]:
    """For the escalated jobs that this attempt at a plan left waiting: the reserved slots, and each job's GPU."""
    snapshot = attempt.snapshot
    reserved: dict[GpuId, int] = {}
    gpu_of: dict[str, GpuId] = {}
    if all(attempt.place_of(snapshot.jobs[row]) for row in scores.priority.escalated):
        return reserved, gpu_of
    present = PlanBuilder(snapshot)
    given: defaultdict[GpuId, int] = defaultdict(int)  # the slots on which earlier escalated jobs are starting
    for job in map(snapshot.jobs.__getitem__, scores.priority.escalated):
        if place := attempt.place_of(job):
            given[place.gpu_id] |= attempt.slots(place)
            continue
        gpus = (gpu for gpu in snapshot.gpus if gpu.id not in reserved and present.may_use(job, gpu))
        options = (it for gpu in gpus for it in _options(present, scores, job, gpu) if not it[-1] & given[gpu.id])
        # No job enters reserved slots, so the number of slots in the way can only fall, until the job starts.
        best = min(options, default=None)
        if best:
            lacks_cpus_or_ram, _, gpu_id, slots = best
            gpu_of[job.id], reserved[gpu_id] = gpu_id, slots
            if lacks_cpus_or_ram:
                reserved |= {gpu.id: gpu.model.whole.mask(0) for gpu in snapshot.gpus if gpu.node == gpu_id[0]}
    return reserved, gpu_of


def _options(present: PlanBuilder, scores: Scores, job: Job, gpu: Gpu) -> Iterator[tuple[bool, int, GpuId, int]]:
    """For each position: whether the node lacks CPUs or RAM, how many slots are in the way, the GPU, and the slots."""
    rows, feasibility = scores.table.rows, scores.feasibility
    sizes = feasibility.sizes[gpu.model][rows[job.id]]
    if not sizes.any():
        return
    free_cpus, free_ram_mib = present.free_on(gpu.node)
    lacks_cpus_or_ram = job.cpus > free_cpus or job.ram_mib > free_ram_mib
    if lacks_cpus_or_ram:
        mig_jobs = present.on_node(gpu.node)
        free_cpus += sum(it.cpus for it in mig_jobs)
        free_ram_mib += sum(it.ram_mib for it in mig_jobs)
        if job.cpus > free_cpus or job.ram_mib > free_ram_mib:
            return  # jobs without slices hold them, so keeping the GPUs idle would not help
    residents = ((other, rows[other.id]) for other in present.residents[gpu.id])
    staying = (other for other, row in residents if scores.priority.protected[row] or not feasibility.may_move[row])
    in_the_way, smallest = present.occupied_slots(gpu, staying), gpu.model.profiles[int(sizes.argmax())]
    for slots in map(smallest.mask, smallest.starts):
        if not slots & gpu.blocked:
            yield lacks_cpus_or_ram, (slots & in_the_way).bit_count(), gpu.id, slots
