"""Everything that a policy can see. The daemon and the simulator build the same values.

There is no field for a job's name, its true duration, its true curve or later arrivals.
These are structs, since a tick builds and hashes thousands of them.
"""

import math
from collections.abc import Mapping

from msgspec import Struct, field

from slurm_miso.model.geometry import GpuId, GpuModel, Place, Profile
from slurm_miso.model.pool import LeaseTerm, Pool

LENGTHS_KEPT = 500


class Floor(Struct, frozen=True, cache_hash=True):
    """The smallest slice that a job may be given, and the largest if a limit or an operator sets one."""

    memory_mib: int = 0
    compute: int = 1
    memory_share: float = 0.0  # of the GPU's memory, for a job whose need is unknown
    # Of the GPU's multiprocessors, below which the job's scaled-up time limit would exceed the partition's or the
    # QOS's.
    sm_share: float = 0.0
    most_compute: int = 99  # set by a QOS or association limit, or by `slurm-miso resize`

    def admits(self, model: GpuModel, profile: Profile) -> bool:
        # "Half a GPU" has to admit a 3g slice, which the driver's overhead leaves just short of half.
        memory_share = profile.slots / model.whole.slots
        return (
            profile.memory_mib >= self.memory_mib
            and self.compute <= profile.compute <= self.most_compute
            and memory_share >= self.memory_share
            and model.share(profile) >= self.sm_share
        )

    def smallest(self, model: GpuModel) -> Profile | None:
        return next((profile for profile in model.profiles if self.admits(model, profile)), None)


class Rate(Struct, frozen=True, cache_hash=True):
    """A job's steady speed on a size that it has really run on."""

    model: str
    profile: str
    sm_share: float
    batches_per_s: float


class Job(Struct, frozen=True, cache_hash=True):
    """A job that has a place, or one that Slurm would start if slurm-miso gave it a place."""

    id: str  # as Slurm's commands take it: "12", or "12_3" for an array task
    submitted_s: float  # the first submission, plus the time for which Slurm has held it back since
    floor: Floor = Floor()
    place: Place | None = None
    resizable: bool = True  # false for a pinned job, which keeps the slice that it starts on
    movable: bool = True  # whether a plan may change its place now; a resizable job that is starting up is not
    started: bool = False  # whether its next start costs a restart
    restarts: int = 0
    restart_cost_s: float = 30.0
    worked_s: float = 0.0  # time spent working so far, on any size
    batches: float = 0
    total: float | None = None
    rates: tuple[Rate, ...] = ()
    priority: int = 1  # Slurm's: higher goes first, and only ratios mean anything
    cpus: int = 0
    ram_mib: int = 0
    nodes: frozenset[str] | None = None  # where it may run; None is anywhere
    quotas: tuple[str, ...] = ()  # the keys of `Snapshot.quotas` that its compute slices count against
    like_rates: tuple[Rate, ...] = ()  # measured on similar earlier jobs of the same user
    predicted: tuple[float, ...] = ()  # step times on `predictor.SIZES`, from a run under MPS
    user: int = 0
    may_share: bool = True  # false once it has died under MPS
    profiled: bool = False  # whether it, or a similar job, has been profiled under MPS
    sampled: bool = False  # whether its rate at its present MPS cap has been measured
    served_s: float = 0.0  # its time so far, weighted by its share of a GPU
    urgent: bool = False  # interactive or inference work, for which a site may keep room
    tier: int = 0  # Slurm serves a higher tier first, whatever the priorities
    preemptible: bool = False  # whether the site lets other jobs preempt it
    limit_s: float | None = None  # the time that it has left, on the size that its --time refers to
    limit_stretches: bool = False  # whether that size is a whole GPU, so that its limit is longer on a smaller slice
    ends_by_s: float | None = None  # for a job that has a place: when its present time limit ends
    qos_depth: int = 0  # how many of the waiting jobs' QOS may preempt its own; Slurm serves their jobs first
    finish_by_s: float | None = None  # a deadline or a reservation that it could miss if it were sent back to wait
    barred_gpus: frozenset[GpuId] = frozenset()  # borrowed GPUs to which it may not be moved, because of their leases
    keeps_a_slice: bool = False  # jobs are being packed closer, which is given up if this one is left waiting
    names_its_size: bool = False  # it asked for a profile by name, and gets no more than that if it is pinned


class Gpu(Struct, frozen=True):
    node: str
    index: int
    model: GpuModel
    blocked: int = 0  # slots under slices that no job of the snapshot holds: foreign, stuck or not yet removed
    open: bool = True  # a plan neither adds to a closed GPU nor takes from it
    lease: LeaseTerm | None = None  # None for a dedicated GPU

    @property
    def id(self) -> GpuId:
        return self.node, self.index


class Node(Struct, frozen=True):
    """What is free on a node, after all running and admitted jobs, with or without slices."""

    free_cpus: int
    free_ram_mib: int
    cpus_per_gpu: float = math.inf  # of the whole node, whether in use or not
    ram_mib_per_gpu: float = math.inf


class Snapshot(Struct, frozen=True):
    now_s: float
    gpus: tuple[Gpu, ...]
    jobs: tuple[Job, ...]  # in order of first submission; every place is on one of `gpus`
    nodes: Mapping[str, Node] = field(default_factory=dict)  # a node that is missing has no limits
    quotas: Mapping[str, int] = field(default_factory=dict)  # compute slices left under each limit on gres/mig
    lengths_s: tuple[float, ...] = ()  # the `served_s` with which the latest jobs ended
    pool: Pool | None = None  # None if the site lends no GPU; `gpus` has only the dedicated and the borrowed ones
    unlisted_gpus: int = 0  # in a pool, free GPUs that are left out of `gpus` because those listed are more than enough

    @property
    def gpu_count(self) -> int:
        return len(self.gpus) + self.unlisted_gpus
