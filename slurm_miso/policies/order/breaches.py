"""Finds where a policy's plan breaks Slurm's order, or endangers a job that must finish by a certain time."""

from collections.abc import Iterator, Sequence

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Plan
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.order.forecast import Forecast, request_of
from slurm_miso.policies.order.ranking import Ranking
from slurm_miso.policies.order.turns import Turns


def carried_out(snapshot: Snapshot, plan: Plan) -> PlanBuilder:
    outcome, changes = PlanBuilder(snapshot), {change.job_id: change for change in plan.changes}
    for job in snapshot.jobs:
        if job.id in changes:
            outcome.assign(job, changes[job.id].place, "")
    return outcome


def wrongly_evicted(outcome: PlanBuilder, ranking: Ranking) -> Iterator[str]:
    moved = outcome.moved()
    for job, place, _ in moved:
        if job.place and not place:
            successors = (other for other, new, _ in moved if new and new.gpu_id == job.place.gpu_id)
            if ranking.is_exact or job.finish_by_s is not None or any(ranking.outranks(job, it) for it in successors):
                yield job.id


def first_passed_over(outcome: PlanBuilder, ranking: Ranking, turns: Turns) -> Job | None:
    """The first job that is left waiting although it could have started, but for jobs that it outranks."""
    started = [(job, place) for job, place, _ in outcome.moved() if place and not job.place]
    if not (started or turns.due):
        return None
    checked = set()
    for job in turns.queue:
        if outcome.place_of(job):
            continue
        if job.id in turns.due and ranking.outranks(job, turns.queue[-1]):
            return job
        if started and request_of(job) not in checked and turns.forecast.is_within_quotas(job):
            checked.add(request_of(job))
            started = [(other, place) for other, place in started if ranking.outranks(job, other)]
            if _fits_without(job, started, outcome, turns.forecast):
                return job
    return None


def _fits_without(job: Job, passers: Sequence[tuple[Job, Place]], outcome: PlanBuilder, forecast: Forecast) -> bool:
    ids = {other.id for other, _ in passers}
    for gpu in {outcome.gpus[place.gpu_id] for _, place in passers}:
        profile = forecast.smallest(job.floor, gpu.model)
        if not (profile and outcome.may_use(job, gpu)):
            continue
        cpus, ram_mib = outcome.free_on(gpu.node)
        for other in (other for other, place in passers if place.node == gpu.node):
            cpus, ram_mib = cpus + other.cpus, ram_mib + other.ram_mib
        taken = outcome.occupied_slots(gpu, (other for other in outcome.residents[gpu.id] if other.id not in ids))
        if job.cpus <= cpus and job.ram_mib <= ram_mib and any(not profile.mask(it) & taken for it in profile.starts):
            return True
    return False
