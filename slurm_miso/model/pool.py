"""The GPUs that stay Slurm's, as a policy sees them, and what a plan may ask of their leases."""

from msgspec import Struct

from slurm_miso.model.geometry import GpuId, GpuModel


class LeaseTerm(Struct, frozen=True):
    """The lease under which a GPU is borrowed."""

    until_s: float  # when its time limit ends
    preemptible: bool = False  # whether the site lets other jobs preempt it


class Lender(Struct, frozen=True):
    """A node's GPUs that are not borrowed now. Slurm chooses which of them a lease gets, so they are only counted."""

    node: str
    model: GpuModel
    free_gpus: int
    busy_until_s: tuple[float, ...] = ()  # for each GPU that a whole-GPU job holds, when that job's limit ends
    lends_at_once: bool = True  # false while Slurm keeps a lease waiting although this node has a free GPU
    preemptible: bool = False  # whether the site would let other jobs preempt a lease on this node


class WholeGpuJob(Struct, frozen=True):
    """A job that asks Slurm for whole GPUs, and waits for nothing but resources or its turn."""

    id: str
    submitted_s: float
    gpus_per_node: int
    node_count: int = 1
    limit_s: float | None = None
    priority: int = 1
    tier: int = 0
    nodes: frozenset[str] | None = None  # the pool's nodes on which it may run; None is all of them
    qos_depth: int = 0  # as for a MIG job


class Pool(Struct, frozen=True):
    lenders: tuple[Lender, ...]  # one for each of the pool's nodes that is in service
    waiting: tuple[WholeGpuJob, ...] = ()  # in Slurm's order
    max_leases: int | None = None  # running and waiting leases together
    notice_s: float = 0.0  # how long before a lease ends its jobs must be asked to save


class LeaseRequest(Struct, frozen=True):
    """A lease that should be in Slurm's queue."""

    job_id: str  # the best MIG job that it would serve; the lease stands where that job stands
    limit_s: float
    reason: str
    nodes: frozenset[str] | None = None  # where a GPU would help; None is anywhere in the pool
    is_spare: bool = False  # wanted only to spread running jobs out, so it stands behind every other job


class LeaseChange(Struct, frozen=True):
    """A new end for a running lease, earlier or later."""

    gpu_id: GpuId
    until_s: float | None  # None gives the GPU back as soon as its last slice has gone
    reason: str
