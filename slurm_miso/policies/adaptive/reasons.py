"""The planner's decisions in words, as `slurm-miso explain` and `squeue` show them to a job's owner."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import compress

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.snapshot import Gpu, Job
from slurm_miso.policies.adaptive.scoring import Scores
from slurm_miso.policies.builder import PlanBuilder

_LEAST_UNCERTAINTY_SHOWN = 0.05


def why_changed(builder: PlanBuilder, scores: Scores, job: Job, place: Place | None) -> str:
    if job.floor.compute == job.floor.most_compute and place:
        return "this is the only size that the job may have (set by `slurm-miso resize`, a Slurm limit or `calibrate`)"
    if not job.place:
        assert place
        return _why_started(scores, job, place)
    before, after = _speed(scores, job, job.place), _speed(scores, job, place)
    if place and before and after > before * 1.01:
        gain = f"the job should run {after / before:.2f} times as fast on {place.profile} as on {job.place.profile}"
        return f"{gain}{_uncertainty(scores, job, place)}, which outweighs a restart of {job.restart_cost_s:.0f} s"
    loss = f"; this job should keep {after / before:.0%} of its present speed" if before and after else ""
    return _why_displaced(builder, scores, job, job.place) + loss


def _why_started(scores: Scores, job: Job, place: Place) -> str:
    row, model = scores.table.rows[job.id], scores.table.model_of[place.gpu_id]
    if row in scores.priority.entitled:
        return "the site keeps slices for interactive and inference jobs"
    if row in scores.priority.escalated:
        return "the job has waited as long as the site allows, so it goes before other jobs"
    if not job.resizable and job.names_its_size and model.profile(place.profile) == job.floor.smallest(model):
        return "the job asked for this size by name"
    if not job.resizable and scores.feasibility.sizes[model][row].sum() == 1:
        meets = "meets the request in the time that the job is allowed" if job.floor.sm_share else "meets the request"
        return f"this is the smallest slice that {meets}; the job gets no more, as it cannot be shrunk later"
    if not job.resizable and model.profile(place.profile) != job.floor.smallest(model):
        return "the job gets more than it needs, because the cluster has room for that"
    if place.is_whole_gpu(model):
        return "the job gets the whole GPU, because no other job would gain more from a part of it"
    source = ", judging by its owner's similar jobs" if job.like_rates and not job.rates else ""
    speed = f"{_speed(scores, job, place):.0%} of a whole GPU{_uncertainty(scores, job, place)}"
    return f"this size gives the best overall progress for all jobs; expected speed: {speed}{source}"


def _why_displaced(builder: PlanBuilder, scores: Scores, job: Job, old: Place) -> str:
    others = ((other, builder.place_of(other)) for other in builder.residents[old.gpu_id] if other is not job)
    successor = next((other for other, place in others if place and builder.slots(place) & builder.slots(old)), None)
    if not successor:
        return "the job's present slice no longer suits it"
    if scores.table.rows[successor.id] in scores.priority.entitled:
        return f"the site keeps the slice for urgent jobs, and job {successor.id} needs it"
    if scores.table.rows[successor.id] in scores.priority.escalated:
        return f"job {successor.id} has waited as long as the site allows, and needs the slice"
    return f"job {successor.id} gains more from the slice, given its speed, remaining work and priority"


def _speed(scores: Scores, job: Job, place: Place | None) -> float:
    if not place:
        return 0.0
    model, size = scores.table.size_of(place)
    return float(scores.table.speeds[model][scores.table.rows[job.id], size])


def _uncertainty(scores: Scores, job: Job, place: Place) -> str:
    model, size = scores.table.size_of(place)
    spread = scores.table.estimate(job, model).spread
    uncertainty = max(spread[size], spread[-1]) if spread else 0.0
    return f" (give or take {uncertainty:.0%})" if uncertainty >= _LEAST_UNCERTAINTY_SHOWN else ""


class WaitReasons(Mapping[str, str]):
    """Why each job is left without a place. A reason is computed on demand, and the simulator never asks for one."""

    def __init__(self, builder: PlanBuilder, scores: Scores, reserved_gpus: Mapping[str, GpuId]) -> None:
        self._builder, self._scores, self._reserved_gpus = builder, scores, reserved_gpus
        self._by_request: dict[object, str] = {}

    @cached_property
    def _jobs(self) -> dict[str, Job]:
        return {job.id: job for job in self._builder.snapshot.jobs if not self._builder.place_of(job)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, job_id: str) -> str:
        job, row = self._jobs[job_id], self._scores.table.rows[job_id]
        if job_id in self._reserved_gpus:
            node, index = self._reserved_gpus[job_id]
            return f"a slice on {node} GPU {index} is reserved for this job, once jobs that cannot be moved have ended"
        if row in self._scores.deferred:
            return f"job {self._scores.deferred[row]} is about to end, and this job is waiting for its slice"
        request = job.floor, job.resizable, job.nodes, job.barred_gpus, job.cpus, job.ram_mib, job.quotas
        if request not in self._by_request:
            self._by_request[request] = self._obstacle(job, row)
        return self._by_request[request]

    def _obstacle(self, job: Job, row: int) -> str:
        builder = self._builder
        gpus = [gpu for gpu in builder.snapshot.gpus if builder.may_use(job, gpu)]
        if not gpus:
            return "slices are being changed on all the GPUs that this job may use"
        free = {node: builder.free_on(node) for node in {gpu.node for gpu in gpus}}
        gpus = [gpu for gpu in gpus if job.cpus <= free[gpu.node][0] and job.ram_mib <= free[gpu.node][1]]
        if not gpus:
            return f"no node that this job may use has {job.cpus} CPUs and {job.ram_mib:,} MiB of RAM free"
        least = min((size.compute for gpu in gpus if (size := job.floor.smallest(gpu.model))), default=1)
        for name in (name for name in job.quotas if builder.snapshot.quotas.get(name, least) < least):
            return f"a limit on {name if name.startswith('gres/') else 'gres/mig'} has been reached"
        if row in self._scores.feasibility.barred_from_kept:
            return "every slice that is large enough is in use, or is kept for interactive and inference jobs"
        if not any(self._could_make_room(gpu, row) for gpu in gpus):
            return "every slice that is large enough is blocked by jobs or slices that cannot be moved now"
        return "other jobs gain more from the GPUs, given their speed, remaining work and priority"

    def _could_make_room(self, gpu: Gpu, row: int) -> bool:
        feasibility, rows = self._scores.feasibility, self._scores.table.rows
        immovable = (job for job in self._builder.residents[gpu.id] if not feasibility.may_move[rows[job.id]])
        fixed = self._builder.occupied_slots(gpu, immovable)
        profiles = compress(gpu.model.profiles, feasibility.sizes[gpu.model][row])
        return any(not profile.mask(start) & fixed for profile in profiles for start in profile.starts)
