"""What Slurm says about the cluster and its MIG jobs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import lru_cache

from slurm_miso.model.geometry import Place
from slurm_miso.model.precedence import JobClass, Precedence
from slurm_miso.model.privacy import Privacy
from slurm_miso.model.reservation import Reservation
from slurm_miso.model.ticket import Ticket

LICENCE = "mig_slice"


def mig_type_of(index: int) -> str:
    """The type of the `mig` GRES that names the device file of a node's GPU."""
    return f"g{index}"


def names_another_gpu(gres: str, index: int) -> bool:
    """Whether a job's GRES, as squeue prints them, give it the device file of some other GPU of its node."""
    typed = re.search(r"\bmig:(g\d+)", gres)
    return typed is not None and typed[1] != mig_type_of(index)


@lru_cache(maxsize=1 << 15)  # each tick sorts the same jobs
def job_number(job_id: str) -> tuple[int, int]:
    """The job's number and its array task's, which put jobs that were submitted in the same second in order."""
    number, _, task = job_id.partition("_")
    if not number.isdecimal():  # a component of a heterogeneous job, as in 12+1
        number = number.partition("+")[0]
    return int(number), int(task) if task.isdecimal() else 0


class State(StrEnum):
    PENDING = "pending"
    RUNNING = "running"
    PAUSED = "paused"  # suspended or stopped: the job keeps its slice, but its wrapper cannot answer
    COMPLETING = "completing"  # ended or requeued, but the epilog is still running


@dataclass(frozen=True, slots=True)
class SlurmJob:
    id: str
    ticket: Ticket
    state: State = State.PENDING
    uid: int = 0
    gated: bool = True
    own_licences: tuple[str, ...] = ()
    other_gres: tuple[str, ...] = ()
    stopped_by: str = ""  # Slurm's reason, if a hold, a dependency or a limit keeps the job pending
    reason: str = ""
    comment: str = ""
    priority: int = 1
    nice: int = 0
    run: int = 0  # Slurm's restart count
    batch: bool = True
    requeue: bool = True
    limit_s: int | None = None
    used_s: int = 0
    submitted_s: int = 0  # Slurm's SubmitTime, which a requeue resets
    eligible_s: int | None = None
    cpus: int = 1
    ram_mib: int = 0
    exclusive: bool = False
    partitions: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()
    constraint: str = ""
    reservation: str = ""
    array_limit: int | None = None
    compute: int = 1  # the job's `mig` count
    mig_type: str = ""  # the type of its `mig` GRES, if it was last admitted to a GPU that has one
    user: str = ""  # `user`, `account` and `qos` are set only where Slurm enforces limits
    account: str = ""
    qos: str = ""
    quotas: tuple[str, ...] = ()  # the keys of `Cluster.quotas` that the job's `mig` count is charged to
    most_compute: int | None = None  # the largest `mig` count that the QOS and association allow for one job
    max_wall_s: int | None = None  # the longest time limit that the QOS and association allow
    ticket_in_comment: bool = True  # if false, `ticket` is rebuilt from the GRES count, or restored from its copy
    tier: int = 0  # the PriorityTier of its partition; the highest, if it names several
    preempt_mode: str = ""  # "requeue", "cancel" or "suspend" if the site lets other jobs preempt it
    gpu_quotas: tuple[str, ...] = ()  # the keys of `Cluster.gpu_quotas` that bind the job
    deadline_s: int | None = None
    least_s: int = 0  # its --time-min
    restored_age: int = 0  # the part of `priority` that Slurm does not count, since it resets the age at a requeue

    @property
    def array(self) -> str | None:
        array, is_task, _ = self.id.partition("_")
        return array if is_task else None

    @property
    def waiting(self) -> bool:
        return self.state is State.PENDING and (self.gated or self.claim is not None)

    @property
    def is_only_offered(self) -> bool:
        """Whether it still has its own request for `gpu:1`, so that Slurm has yet to see its ticket."""
        return self.ticket.own is not None and self.ticket.assignment is None

    @property
    def claim(self) -> Place | None:
        """The place for which the job waits in Slurm's own queue. See `daemon/control/slurm_rules/claims.py`."""
        is_claiming = self.ticket.claims and self.state is State.PENDING and not self.gated
        return self.ticket.place_in(self.run) if is_claiming else None

    @property
    def place(self) -> Place | None:
        """The place that the job holds, or has been admitted to."""
        return None if self.waiting or self.state is State.COMPLETING else self.ticket.place_in(self.run)


@dataclass(frozen=True, slots=True)
class SlurmNode:
    name: str
    usable: bool = True
    state: str = "idle"
    cpus: int = 1
    free_cpus: int = 1
    free_ram_mib: int = 0
    threads: int = 1
    features: frozenset[str] = frozenset()
    partitions: frozenset[str] = frozenset()  # only partitions that are up
    reservations: frozenset[str] = frozenset()  # only active reservations
    asleep: bool = False  # powered down; Slurm wakes the node when it gives it a job
    booting: bool = False
    mig_types: frozenset[str] = frozenset()  # empty if the node's `mig` GRES is only a count
    ram_mib: int = 0
    gpus: int = 0  # the whole GPUs that Slurm hands out, to jobs and to leases
    used_gpus: int = 0
    gpu_types: frozenset[str] = frozenset()
    has_spare_tokens: bool = False  # each type's `mig` count is one more than its GPU has, as on Slurm 22.05
    has_mig: bool = True  # whether Slurm knows the GRES `mig` on the node

    def mig_type(self, index: int) -> str:
        return mig_type_of(index) if mig_type_of(index) in self.mig_types else ""


@dataclass(frozen=True, slots=True)
class PerGpu:
    """DefCpuPerGPU and DefMemPerGPU; 0 where one is not set."""

    cpus: int
    ram_mib: int


@dataclass(frozen=True, slots=True)
class GpuQuota:
    """A limit on the sum of gres/gpu, and the running jobs that count toward it without being bound by our planning."""

    gpus: int
    whole: Mapping[str, int] = field(default_factory=dict)  # the GPUs of each whole-GPU job, by its id
    sliced: tuple[str, ...] = ()  # MIG jobs for which another limit overrides this one
    counts_jobs: bool = False  # a limit on a static MIG type counts each such slice as one


@dataclass(frozen=True, slots=True)
class CpuRequest:
    """What an eligible pending job with no slice and no GPU needs on each of its nodes."""

    partitions: frozenset[str]
    cpus: int
    ram_mib: int


@dataclass(frozen=True, slots=True)
class Drift:
    """What Slurm's configuration has lost since `install`."""

    lacks_gate: bool = False  # Slurm runs without the licence, or without the GRES `mig`
    will_lack_gate: bool = False  # it will when it next reads slurm.conf
    lacks_submit_plugin: bool = False

    @property
    def stops_jobs(self) -> bool:
        return self.lacks_gate or self.will_lack_gate


@dataclass(frozen=True, slots=True)
class Cluster:
    now_s: float  # the controller's clock, read before Slurm was asked
    jobs: tuple[SlurmJob, ...]
    nodes: Mapping[str, SlurmNode]
    max_time_s: Mapping[str, int] = field(default_factory=dict)  # MaxTime, for each partition that has one
    gate_until_s: float | None = None  # when the gate's reservation ends; None if the gate is open
    logs_append: bool = True
    quotas: Mapping[str, int] = field(default_factory=dict)  # each limit on the sum of gres/mig over running jobs
    bills_slices: bool = False  # whether a partition's TRESBillingWeights name gres/mig
    may_rebill: bool = True  # false with disable_job_shrink, which forbids the edit that corrects a bill
    requeue_delay_s: int = 120  # how long Slurm holds a requeued job back
    withdraws_starts_without_prolog: bool = False  # see `daemon/control/gate/skipped_prologs.py`
    precedence: Precedence = field(default_factory=Precedence)  # each partition's tier, and who may preempt whom
    gpu_quotas: Mapping[str, GpuQuota] = field(default_factory=dict)
    gpu_defaults: Mapping[str, PerGpu] = field(default_factory=dict)  # by partition
    reservations: tuple[Reservation, ...] = ()
    cpu_requests: frozenset[CpuRequest] = frozenset()
    free_licences: Mapping[str, int] = field(default_factory=dict)  # read only while a waiting job asks for one
    plain_running: frozenset[JobClass] = frozenset()  # of the running jobs without slices, where the site preempts
    privacy: Privacy = field(default_factory=Privacy)
    drift: Drift = Drift()
