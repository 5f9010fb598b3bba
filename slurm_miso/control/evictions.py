"""Running jobs that must leave their slices whatever the policy thinks. They wait, and the policy places them anew."""

from collections.abc import Iterator, Sequence

from slurm_miso.control import needs
from slurm_miso.control.moves import gpus_of
from slurm_miso.control.tick import Tick
from slurm_miso.model.geometry import Place, gpu_key
from slurm_miso.model.plan import MPS_POLICIES, Change
from slurm_miso.model.snapshot import Job, Snapshot


def besides(tick: Tick, snapshot: Snapshot, planned: Sequence[Change]) -> Iterator[Change]:
    changed = {change.job_id for change in planned}
    busy = gpus_of([leg for move in tick.moves for leg in move.legs])
    for job in snapshot.jobs:
        may_move = job.place and job.movable and job.id not in changed and job.place.gpu_id not in busy
        if may_move and job.place and (why := _must_leave(tick, job, job.place)):
            yield Change(job.id, None, why)


def _must_leave(tick: Tick, job: Job, place: Place) -> str:
    controls = tick.world.controls
    if place.shared and tick.config.policy not in MPS_POLICIES:
        return "the site's policy no longer shares slices"
    if controls.drained and (drain := controls.drained.get(gpu_key(place.gpu_id))) and drain.moves_jobs:
        return "an operator is emptying its GPU"
    # A shared slice is of no one size, and the policy would only put the job back on it.
    is_held = job.id in controls.holds and not place.shared and needs.is_held(tick, tick.jobs[job.id])
    if is_held and (shape := tick.shape(place)):
        return "" if job.floor.admits(*shape) else "an operator has set its size"
    return ""
