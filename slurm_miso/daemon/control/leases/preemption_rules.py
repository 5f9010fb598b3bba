"""Slurm preempts a lease by the lease's partition and QOS. These rules keep that true to the jobs under it."""

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.pool_listing import Lease
from slurm_miso.model.precedence import EVICTING, JobClass


def class_for(tick: Tick, job: SlurmJob) -> JobClass:
    """The partitions and the QOS of a lease for the job. An empty QOS is the default one of the leases' user.

    That is used wherever preemption would treat it alike, since a lease also counts against its QOS's limits on jobs.
    """
    allowed, precedence = tick.config.lease_partitions, tick.input.cluster.precedence
    partitions = tuple(name for name in job.partitions if not allowed or name in allowed) or allowed
    needs_qos = precedence.preempts_by == "qos" and not precedence.treats_alike(job.qos, tick.input.pool.default_qos)
    return JobClass(partitions, job.qos if needs_qos else "")


def is_preemptible(tick: Tick, lease: Lease) -> bool:
    return tick.input.cluster.precedence.preempt_mode(lease.partitions, lease.qos) in EVICTING


def gpus_of_other_classes(tick: Tick, own: JobClass) -> frozenset[GpuId]:
    """The GPUs whose leases can be preempted by other jobs than a lease of the class `own` can."""
    precedence = tick.input.cluster.precedence
    preemptors = precedence.preemptors(own._replace(qos=own.qos or tick.input.pool.default_qos))
    leases = {gpu_id: tick.pool.leases[lease_id] for lease_id, gpu_id in tick.pool.leased_gpus.items()}
    return frozenset(
        gpu_id
        for gpu_id, lease in leases.items()
        if precedence.preemptors(JobClass(lease.partitions, lease.qos)) != preemptors
    )


def will_preempt_lease(tick: Tick, job: SlurmJob, gpu_id: GpuId) -> bool:
    """Whether a lease for the job can take this GPU from its lease. Slurm then chooses what is preempted."""
    lease, own = tick.pool.lease_on(gpu_id), class_for(tick, job)
    if not (lease and is_preemptible(tick, lease) and has_room_for_a_lease(tick)):
        return False
    return tick.input.cluster.precedence.may_preempt(own.partitions, own.qos, JobClass(lease.partitions, lease.qos))


def has_room_for_a_lease(tick: Tick) -> bool:
    return not tick.config.max_leases or len(tick.pool.leased_gpus) < tick.config.max_leases
