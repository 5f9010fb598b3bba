"""A simulated site, its jobs, and the figures of a run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Literal

from msgspec.structs import replace

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.job_kind import Number
from slurm_miso.model.snapshot import Floor
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.results import JobTimes, RunSummary, summary_of
from slurm_miso.simulator.traces.jobs import TraceJob
from slurm_miso.simulator.whole_site.node_use import NOTHING, Resources

Resizable = Literal["none", "half", "all"]
Sharing = Literal["backfill", "pool", "split"]
PINNED_SHARE_OF_GPU = 0.5  # a pinned job's peak memory is not measured, so it gets the default of a real site


@dataclass(frozen=True, slots=True)
class SiteJob:
    id: str
    submit_s: float
    duration_s: float  # on whole GPUs
    gpus: int = 1
    limit_s: float | None = None
    workload: str = ""  # the key of its speed curve; a job that has none always takes whole GPUs
    is_scored: bool = True  # the figures leave out a job that only sets the scene
    kind: str = ""  # for routing; a job that has none is never routed
    needs: Resources = NOTHING  # on each of its nodes
    # The rest is what routing learns of it.
    numbers: tuple[Number, ...] = ()
    peak_mib: int | None = None  # None is the most that the smallest slice of its curve allows
    use: float | None = None
    fails: bool = False  # it ends with an error wherever it runs
    asks_for_slice: bool = False  # even where the others are routed

    @property
    def traced(self) -> TraceJob:
        return TraceJob(self.id, self.submit_s, self.duration_s, self.workload, self.gpus)

    @property
    def planned_s(self) -> float:
        """The limit by which Slurm plans. A trace may show a job running past its limit, in the site's grace time."""
        return math.inf if self.limit_s is None else max(self.limit_s, self.duration_s)


@dataclass(frozen=True)
class Site:
    setup: Setup  # the GPUs, the speed curves and the planner's rules
    sharing: Sharing = "pool"  # "backfill" is whole GPUs only; "split" dedicates some GPUs to slices for good
    resizable: Resizable = "all"  # "half" is the jobs with an even id, or an even position if the id is no number
    dedicated: int = 0  # the last GPUs. In a pool, the rest are borrowed as needed
    gpus_per_node: int = 4
    policy: str = "adaptive"
    pinned_floors: Mapping[str, Floor] = field(default_factory=dict)  # by workload, where records show the need
    routes: bool = False  # every job asks for whole GPUs, and only the router gives slices
    max_slowdown: float = Config.max_slowdown
    node_size: Resources = NOTHING  # what is 0 here must be 0 in every job
    gives_work_rate: bool = True  # whether the cards have GPM, as from Hopper on
    watched: Sequence[SiteJob] = ()  # earlier jobs, of which the router has the records at the start

    def pinned_floor(self, workload: str) -> Floor:
        floor = self.setup.curves[workload].floor
        by_default = replace(floor, memory_share=max(floor.memory_share, PINNED_SHARE_OF_GPU))
        return self.pinned_floors.get(workload, by_default)

    def uses_slices(self, job: SiteJob) -> bool:
        if self.sharing == "backfill" or (self.routes and not job.asks_for_slice):
            return False
        return job.gpus == 1 and bool(job.workload)

    def is_resizable(self, job: SiteJob, position: int) -> bool:
        if self.resizable != "half":
            return self.resizable == "all"
        return (int(job.id[-1]) if job.id.isdecimal() else position) % 2 == 0

    def shape(self, gpus: int) -> tuple[int, int]:
        """The GPUs on each node, and the nodes. A job too large for one node takes whole nodes."""
        return min(gpus, self.gpus_per_node), -(-gpus // self.gpus_per_node)

    def fits(self, job: SiteJob) -> bool:
        if not self.node_size.holds(job.needs):
            return False
        if self.uses_slices(job):
            return self.sharing == "pool" or self.dedicated > 0
        return math.prod(self.shape(job.gpus)) <= self.setup.gpus - self.dedicated

    def require_room_for(self, jobs: Sequence[SiteJob]) -> None:
        if not jobs:
            raise MisoError("there is no job to simulate.")
        if not 0 <= self.dedicated <= self.setup.gpus:
            raise MisoError(f"cannot dedicate {self.dedicated} GPUs: the site has {self.setup.gpus}.")
        if job := next((job for job in jobs if not self.fits(job)), None):
            if not self.node_size.holds(job.needs):
                raise MisoError(f"job {job.id} needs more CPUs or RAM than a node has.")
            if self.uses_slices(job):
                raise MisoError(f"job {job.id} needs a slice, and no GPU is dedicated to slices.")
            raise MisoError(
                f"job {job.id} needs {job.gpus} whole GPUs, in nodes of {self.gpus_per_node}, "
                f"and Slurm has only {self.setup.gpus - self.dedicated} to give."
            )


@dataclass(frozen=True)
class SiteFigures(RunSummary):
    mean_wait_s: float  # from submission to the first start
    small_jct_s: float  # the mean of the one-GPU jobs
    large_wait_s: float  # the mean of the jobs of several GPUs
    longest_large_wait_s: float
    gpu_hours: float  # for which GPUs were held by jobs or by leases, or were dedicated


@dataclass(frozen=True)
class RoutingFigures:
    """Shares of the one-GPU jobs."""

    sliced: float
    slowed: float  # by more than `max_slowdown` and the noise of a measurement
    rerun: float


def figures_of(jobs: Sequence[JobTimes], gpu_seconds: float, plan_s: Sequence[float] = ()) -> SiteFigures:
    small_jct_s = [job.jct_s for job in jobs if job.gpus == 1]
    large_waits_s = [job.queued_s for job in jobs if job.gpus > 1]
    return SiteFigures(
        **asdict(summary_of(jobs, plan_s)),
        mean_wait_s=fmean(job.queued_s for job in jobs),
        small_jct_s=fmean(small_jct_s or [0.0]),
        large_wait_s=fmean(large_waits_s or [0.0]),
        longest_large_wait_s=max(large_waits_s, default=0.0),
        gpu_hours=gpu_seconds / 3600,
    )
