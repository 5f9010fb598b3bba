"""Running jobs that must leave their slices regardless of the plan. They return to the queue to be placed again."""

from collections.abc import Iterator, Sequence

from slurm_miso.daemon.control.planning import gpu_memory, requirements
from slurm_miso.daemon.control.planning.view import View
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.geometry import Place, gpu_key
from slurm_miso.model.ledger import gpus_of
from slurm_miso.model.plan import Change
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.registry import definition_of


def forced(tick: Tick, view: View, planned: Sequence[Change]) -> Iterator[Change]:
    changed = {change.job_id for change in planned}
    busy = gpus_of(tick.legs)
    for job in view.snapshot.jobs:
        if not (job.place and job.movable) or job.id in changed or job.place.gpu_id in busy:
            continue
        why = tick.pool.why_lease_ends(job.place.gpu_id)
        if not why and job.id not in view.immovable:
            why = _must_leave(tick, job, job.place)
        if why:
            yield Change(job.id, None, why)


def _must_leave(tick: Tick, job: Job, place: Place) -> str:
    controls = tick.input.controls
    if not definition_of(tick.config.policy).supports(place):
        return "the site's policy no longer shares slices under MPS"
    drain = controls.drained.get(gpu_key(place.gpu_id)) if controls.drained else None
    if drain and drain.moves_jobs:
        return "an operator is draining the job's GPU"
    if _lacks_memory(tick, job, place):
        return "it is no longer known to be safe for the job to have less than the default memory"
    # A hold does not apply to a share of an MPS slice: the policy would only put the job back on it.
    is_held = job.id in controls.holds and not place.shared and requirements.has_operator_size(tick, tick.jobs[job.id])
    if is_held and (model := tick.model_of(place)):
        return "" if job.floor.admits(model, place.slice_profile(model)) else "an operator has set the job's size"
    return ""


def _lacks_memory(tick: Tick, job: Job, place: Place) -> bool:
    model = tick.model_of(place)
    if not model or job.floor.admits(model, place.billed_profile(model)):
        return False
    return gpu_memory.is_below_request(tick, tick.jobs[job.id], model, place)
