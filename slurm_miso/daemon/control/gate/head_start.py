"""Lowers an admitted job's nice value until it has started, where Slurm would otherwise not look at it."""

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import Place
from slurm_miso.model.pool_listing import LeaseStage

_AHEAD_OF_SIBLINGS = 100
_MIN_NICE = -2_147_483_645


def nice_for(tick: Tick, job: SlurmJob, place: Place, *, is_claim: bool = False) -> int | None:
    """None if the job's own nice value will do."""
    rise = max(_past_siblings(tick, job), 0 if is_claim else past_gpu_queue(tick, job, place))
    return max(job.nice - rise, _MIN_NICE) if rise else None


def _past_siblings(tick: Tick, job: SlurmJob) -> int:
    """Slurm skips a task while a gated task of the same array outranks it."""
    if not job.array:
        return 0
    return max(0, tick.top_gated_priority_by_array.get(job.array, 0) - job.priority) + _AHEAD_OF_SIBLINGS


def past_gpu_queue(tick: Tick, job: SlurmJob, place: Place) -> int:
    """Slurm's main scheduler stops at the first job that waits for a GPU, although this job needs none of Slurm's.

    On a borrowed GPU, the lease has already waited its turn behind the whole-GPU jobs.
    """
    if not tick.pool.gpus:
        return 0
    partitions = tick.input.cluster.nodes[place.node].partitions
    leases = (it for it in tick.pool.leases.values() if it.stage is LeaseStage.WAITING and not it.is_deferred)
    waiting = [(it.priority, it.partitions) for it in leases]
    if place.gpu_id in tick.pool.gpus:
        waiting += tick.pool.top_waiting_priorities
    top = max((priority for priority, theirs in waiting if not partitions.isdisjoint(theirs)), default=0)
    return max(0, top + 1 - (job.priority - job.restored_age))
