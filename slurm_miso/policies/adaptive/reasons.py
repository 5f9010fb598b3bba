"""The planner's decisions, in words for a job's owner."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from slurm_miso.model.geometry import GpuId, Place
from slurm_miso.model.snapshot import Gpu, Job
from slurm_miso.policies.adaptive.worth import Worth
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.packing import NEVER

_WORTH_SAYING = 0.05


def why_changed(builder: PlanBuilder, worth: Worth, job: Job, place: Place | None) -> str:
    before, after = _speed(builder, worth, job, job.place), _speed(builder, worth, job, place)
    if job.floor.compute == job.floor.most_compute and place:
        return "it was held to this size"
    if place and job.place and before and after > before * 1.01:
        gain = f"it should run {after / before:.2f} times as fast there{_doubt(builder, worth, job, place)}"
        return f"{gain}, which pays for a restart of {job.restart_cost_s:.0f} s"
    if job.place:
        return _making_room(builder, worth, job, job.place) + (
            f"; it should keep {after / before:.0%} of its speed" if before and after else ""
        )
    assert place
    if worth.rows[job.id] in worth.claimants:
        return "the site keeps room for interactive and inference jobs"
    if worth.rows[job.id] in worth.rushed:
        return "it has waited as long as the site allows"
    if not job.resizable and (worth.entering[builder.gpus[place.gpu_id].model][worth.rows[job.id]] > NEVER).sum() == 1:
        return "the smallest slice that meets its request, since it cannot be shrunk later"
    if place.profile == builder.gpus[place.gpu_id].model.whole.name:
        return "no other job gains more from this GPU"
    source = "going by its owner's like jobs, " if job.like_rates and not job.rates else ""
    speed = f"{after:.0%} of its speed on a whole GPU{_doubt(builder, worth, job, place)}"
    return f"the best use of the room that there is; {source}it should run at {speed}"


def _speed(builder: PlanBuilder, worth: Worth, job: Job, place: Place | None) -> float:
    if not place:
        return 0.0
    model = builder.gpus[place.gpu_id].model
    return float(worth.speeds[model][worth.rows[job.id], model.size_of(place.profile)])


def _doubt(builder: PlanBuilder, worth: Worth, job: Job, place: Place) -> str:
    model = builder.gpus[place.gpu_id].model
    spread = worth.believe(job, model).spread
    doubt = max(spread[model.size_of(place.profile)], spread[-1]) if spread else 0.0
    return f" (give or take {doubt:.0%})" if doubt >= _WORTH_SAYING else ""


def _making_room(builder: PlanBuilder, worth: Worth, job: Job, left: Place) -> str:
    others = ((other, builder.place_of(other)) for other in builder.residents[left.gpu_id] if other is not job)
    heirs = [other for other, place in others if place and builder.slots(place) & builder.slots(left)]
    if not heirs:
        return "the slice that it has no longer suits it"
    if worth.rows[heirs[0].id] in worth.claimants:
        return f"its room was lent, and job {heirs[0].id} needs it"
    if worth.rows[heirs[0].id] in worth.rushed:
        return f"job {heirs[0].id} has waited as long as the site allows"
    return f"job {heirs[0].id} gains more from the room, by its speed, work left and priority"


class Waiting(Mapping[str, str]):
    """Why each job is left without a place. It is worked out when it is asked for, which the simulator never does."""

    def __init__(self, builder: PlanBuilder, worth: Worth, promised: Mapping[str, GpuId]) -> None:
        self._builder, self._worth, self._promised = builder, worth, promised
        self._known: dict[object, str] = {}

    @cached_property
    def _jobs(self) -> dict[str, Job]:
        return {job.id: job for job in self._builder.snapshot.jobs if not self._builder.place_of(job)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)

    def __getitem__(self, job_id: str) -> str:
        job, row = self._jobs[job_id], self._worth.rows[job_id]
        if job_id in self._promised:
            return "room is reserved for it on {} GPU {}, once jobs that cannot be moved end".format(
                *self._promised[job_id]
            )
        if row in self._worth.hopes:
            return f"job {self._worth.hopes[row]} is about to end and leave it a slice"
        kind = job.floor, job.resizable, job.nodes, job.cpus, job.ram_mib, job.quotas
        if kind not in self._known:
            self._known[kind] = self._obstacle(job, row)
        return self._known[kind]

    def _obstacle(self, job: Job, row: int) -> str:
        builder = self._builder
        gpus = [gpu for gpu in builder.snapshot.gpus if builder.may_use(job, gpu)]
        if not gpus:
            return "slices are being changed on the GPUs that it may use"
        roomy = [
            gpu
            for gpu in gpus
            if job.cpus <= builder.free_on(gpu.node)[0] and job.ram_mib <= builder.free_on(gpu.node)[1]
        ]
        if not roomy:
            return f"no node that it may use has {job.cpus} CPUs and {job.ram_mib:,} MiB of RAM free"
        if any(builder.snapshot.quotas.get(name, 1) <= 0 for name in job.quotas):
            return "a limit on gres/mig has been reached"
        if row in self._worth.barred:
            return "the room that it needs is taken, or is kept for interactive and inference jobs"
        if not any(self._could_clear(gpu, row) for gpu in roomy):
            return "the room that it needs is held by jobs or slices that cannot be moved now"
        return "other jobs gain more from the room, by their speed, work left and priority"

    def _could_clear(self, gpu: Gpu, row: int) -> bool:
        worth = self._worth
        fixed = self._builder.occupied_slots(
            gpu, (it for it in self._builder.residents[gpu.id] if not worth.free[worth.rows[it.id]])
        )
        offered = (
            it for it, value in zip(gpu.model.profiles, worth.entering[gpu.model][row], strict=True) if value > NEVER
        )
        return any(not profile.mask(start) & fixed for profile in offered for start in profile.starts)
