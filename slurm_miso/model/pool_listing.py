"""What Slurm says about the leases, and about the jobs that ask it for whole GPUs."""

import hashlib
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property


@dataclass(frozen=True)
class LeaseScope:
    """What cannot be changed once a lease is submitted. Waiting leases of one scope can stand in for each other."""

    partitions: tuple[str, ...]
    excluded: tuple[str, ...] = ()
    qos: str = ""
    reservation: str = ""

    @cached_property
    def digest(self) -> str:
        """A lease carries this in its comment, since a site's submit plugin may rewrite the rest."""
        return hashlib.sha256(repr(self).encode()).hexdigest()[:8]


class LeaseStage(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    ENDING = "ending"  # it has ended or is in its grace time, but Slurm has not yet handed the GPU on


@dataclass(frozen=True, slots=True)
class Lease:
    id: str
    stage: LeaseStage
    scope: str = ""  # the digest
    node: str = ""
    priority: int = 1
    submitted_s: int = 0
    start_s: int | None = None  # for a waiting lease, the start that Slurm expects, if it has planned one
    limit_s: int | None = None
    partitions: tuple[str, ...] = ()
    qos: str = ""
    reason: str = ""
    is_blocked: bool = False  # `reason` is a limit or a rule, and not a lack of resources
    was_preempted: bool = False
    is_deferred: bool = False  # it has been submitted, but not yet given its place in the queue
    is_in_grace: bool = False  # preempted, and still running for the site's GraceTime

    @property
    def until_s(self) -> float:
        return float("inf") if self.limit_s is None else (self.start_s or 0) + self.limit_s


@dataclass(frozen=True, slots=True)
class GpuJob:
    """A job that runs on whole GPUs, or waits for nothing but them and its turn."""

    id: str
    gpus_per_node: int
    node_count: int = 1
    gpu_type: str = ""
    is_running: bool = False
    nodes: tuple[str, ...] = ()  # where it runs, or the nodes that it names
    priority: int = 1
    submitted_s: int = 0
    limit_s: int | None = None
    ends_s: int | None = None
    partitions: tuple[str, ...] = ()
    constraint: str = ""
    reservation: str = ""
    exclusive: bool = False
    qos: str = ""


@dataclass(frozen=True, slots=True)
class PoolListing:
    leases: tuple[Lease, ...] = ()
    gpu_jobs: tuple[GpuJob, ...] = ()
    default_qos: str = ""  # of the leases' user; read only under preempt/qos
