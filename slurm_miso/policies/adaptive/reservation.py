"""P7: slots are kept clear for an overdue job that not even putting others out can place now."""

from collections.abc import Iterator

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.snapshot import Gpu, Job
from slurm_miso.policies.adaptive.worth import Worth
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.packing import NEVER


def reserve(tried: PlanBuilder, worth: Worth) -> tuple[dict[GpuId, int], dict[str, GpuId]]:
    """The reserved slots, and the GPU that each such job is promised."""
    reserved: dict[GpuId, int] = {}
    promised: dict[str, GpuId] = {}
    unplaced = [job for job in map(tried.snapshot.jobs.__getitem__, worth.rushed) if not tried.place_of(job)]
    if not unplaced:
        return reserved, promised
    present = PlanBuilder(tried.snapshot)
    for job in unplaced:
        gpus = (gpu for gpu in tried.snapshot.gpus if gpu.id not in reserved and present.may_use(job, gpu))
        # Nothing new enters reserved slots, so the fewest that are in the way can only fall, and the job's turn comes.
        best = min((option for gpu in gpus for option in _options(present, worth, job, gpu)), default=None)
        if best:
            lacks_cpus_or_ram, _, gpu_id, slots = best
            promised[job.id], reserved[gpu_id] = gpu_id, slots
            if lacks_cpus_or_ram:
                reserved |= {gpu.id: gpu.model.whole.mask(0) for gpu in tried.snapshot.gpus if gpu.node == gpu_id[0]}
    return reserved, promised


def _options(present: PlanBuilder, worth: Worth, job: Job, gpu: Gpu) -> Iterator[tuple[bool, int, GpuId, int]]:
    offered = worth.entering[gpu.model][worth.rows[job.id]] > NEVER
    free_cpus, free_ram_mib = present.free_on(gpu.node)
    ours = present.on_node(gpu.node) if job.cpus > free_cpus or job.ram_mib > free_ram_mib else None
    if not offered.any():
        return
    if ours is not None and (
        job.cpus > free_cpus + sum(it.cpus for it in ours)
        or job.ram_mib > free_ram_mib + sum(it.ram_mib for it in ours)
    ):
        return  # jobs that are not ours hold them, so keeping the GPUs idle would not help
    rows = ((other, worth.rows[other.id]) for other in present.residents[gpu.id])
    staying = present.occupied_slots(gpu, (other for other, row in rows if worth.overdue[row] or not worth.free[row]))
    smallest = gpu.model.profiles[int(offered.argmax())]
    for slots in map(smallest.mask, smallest.starts):
        if not slots & gpu.blocked:
            yield ours is not None, (slots & staying).bit_count(), gpu.id, slots
