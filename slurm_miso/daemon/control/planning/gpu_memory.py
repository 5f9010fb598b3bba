"""The GPU memory that a job must have.

A peak so far does not bound the peak to come, and a program may catch the error and go on with less. So a measurement
can always raise a job's memory, but takes it below the site's default only where that is known to be safe.
"""

from msgspec.structs import replace

from slurm_miso.daemon.control.learning import history
from slurm_miso.daemon.control.slurm_rules import limits
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.sizes import floor_of
from slurm_miso.model.snapshot import Floor


def floor(tick: Tick, job: SlurmJob, *, may_restart: bool) -> Floor:
    """`may_restart` says whether the job could be given a larger slice if it ran out of memory."""
    known, earlier = tick.record(job).knowledge, history.footprint(tick, job)
    needs_mib, failed_mib = known.needs_mib or 0, known.failed_mib
    if earlier.needs_mib or earlier.failed_mib:
        most_mib = max((model.whole.memory_mib for model in tick.models), default=0)
        needs_mib = needs_mib or min(earlier.needs_mib or 0, most_mib)
        failed_mib = max(failed_mib, min(earlier.failed_mib, most_mib - 1))
    enough_mib = _known_to_be_enough_mib(tick, job) if may_restart else 0
    least = Floor(enough_mib) if enough_mib else _requested(tick, job)
    memory_mib = max(least.memory_mib, needs_mib, failed_mib + 1 if failed_mib else 0, known.fallback_mib)
    return least if memory_mib == least.memory_mib else replace(least, memory_mib=memory_mib)


def is_below_request(tick: Tick, job: SlurmJob, model: GpuModel, place: Place) -> bool:
    if job.ticket.routed:
        return False
    requested = limits.capped(tick, job, _requested(tick, job))
    in_memory = Floor(memory_mib=requested.memory_mib, memory_share=requested.memory_share)
    return not in_memory.admits(model, place.billed_profile(model))


def _requested(tick: Tick, job: SlurmJob) -> Floor:
    request = tick.config.default_memory.lower() if job.ticket.request == "any" else job.ticket.request
    return floor_of(request, tick.models)


def _known_to_be_enough_mib(tick: Tick, job: SlurmJob) -> int:
    """0 if the job must keep what it requested."""
    record = tick.record(job)
    if job.ticket.request != "any" or not job.ticket.programs or record.died_run is not None:
        return 0
    needs_mib, proved_mib = record.knowledge.needs_mib or 0, history.proved_mib(tick, job)
    if proved_mib and needs_mib <= proved_mib:
        return proved_mib
    # A later stage would start on the small slice, and might not notice a failed allocation.
    is_watched = record.knowledge.sees_failed_allocations and job.ticket.programs == 1
    return needs_mib if is_watched else 0
