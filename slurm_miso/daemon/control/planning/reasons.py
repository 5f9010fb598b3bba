"""Says why each job waits, or has its size."""

from functools import cache, partial

from slurm_miso.daemon.control.planning import requirements
from slurm_miso.daemon.control.planning.view import RoutedSizes, View
from slurm_miso.daemon.control.results import Reasons, Results
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.plan import Plan
from slurm_miso.model.snapshot import Floor


def after_plan(tick: Tick, view: View, plan: Plan, routed_sizes: RoutedSizes) -> Results:
    serving = {gpu_id[0] for gpu_id in tick.gpus if tick.is_in_order(gpu_id)}
    why_unplaceable = cache(partial(_why_unplaceable, tick, serving))
    reasons = dict(view.left_out)
    for seen in view.snapshot.jobs:
        if seen.place:
            reasons[seen.id] = _why_this_size(tick, view, tick.jobs[seen.id])
            continue
        why = why_unplaceable(seen.floor, seen.nodes) or plan.waiting.get(seen.id, "no slice is free for this job")
        routed = routed_sizes.get(seen.id)
        reasons[seen.id] = f"{why}; {routed.reason}" if routed else why
    yield Reasons(reasons)


def of_moves(tick: Tick) -> Results:
    for leg in tick.legs:
        doing = "moving to" if leg.source else "about to start on"
        yield Reasons({leg.job_id: f"{doing} {leg.target or 'the queue'}: {leg.reason}"})


def _why_this_size(tick: Tick, view: View, job: SlurmJob) -> str:
    why = tick.record(job).why
    if job.ticket.routed:
        return why
    if pinned := requirements.pinned_because(tick, job) or requirements.why_out_of_restarts(tick, job):
        return f"{why or 'admitted'}; pinned, since {pinned}"
    if job.id in view.immovable:
        return f"{why or 'admitted'}; not resized, since {view.immovable[job.id]}"
    return why


def _why_unplaceable(tick: Tick, serving: set[str], floor: Floor, nodes: frozenset[str] | None) -> str:
    if not tick.models:
        return "no node has reported a usable GPU"
    if nodes is not None and not nodes:
        return (
            "no node with managed GPUs suits this job now: check its partition, --nodelist, --exclude and --constraint"
        )
    if not serving or (nodes and nodes.isdisjoint(serving)):
        return "the GPUs that this job may use are drained or out of service"
    if not any(floor.smallest(model) for model in tick.models):
        return "no GPU in service has a slice that is large enough for this job"
    return ""
