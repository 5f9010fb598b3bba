"""Joins what Slurm, the nodes and the ledger say about each lease."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.lease import LeaseReport, LeaseState
from slurm_miso.model.ledger import LeaseEntry, Ledger, Setback
from slurm_miso.model.managed import ManagedGpus
from slurm_miso.model.messages import GpuReport
from slurm_miso.model.pool_listing import GpuJob, Lease, LeaseStage, PoolListing


@dataclass(frozen=True)
class PoolFacts:
    gpus: ManagedGpus
    gpu_jobs: tuple[GpuJob, ...]
    leases: Mapping[str, Lease]
    reports: Mapping[GpuId, LeaseReport]
    leased_gpus: Mapping[str, GpuId]  # by lease id
    ledger: Ledger
    now_s: float

    @classmethod
    def join(
        cls, gpus: ManagedGpus, listing: PoolListing, reported: Mapping[GpuId, GpuReport], ledger: Ledger, now_s: float
    ) -> "PoolFacts":
        leases = {lease.id: lease for lease in listing.leases}
        reports = {gpu_id: gpu.lease for gpu_id, gpu in reported.items() if gpu.lease}
        return cls(
            gpus=gpus,
            gpu_jobs=listing.gpu_jobs,
            leases=leases,
            reports=reports,
            leased_gpus={it.job_id: gpu_id for gpu_id, it in reports.items() if it.job_id in leases},
            ledger=ledger,
            now_s=now_s,
        )

    def entry(self, lease: Lease) -> LeaseEntry:
        return self.ledger.leases.get(lease.id) or LeaseEntry()

    @cached_property
    def top_waiting_priorities(self) -> list[tuple[int, tuple[str, ...]]]:
        """The highest priority among the waiting whole-GPU jobs, for each list of partitions that they name."""
        top: dict[tuple[str, ...], int] = {}
        for job in (job for job in self.gpu_jobs if not job.is_running):
            top[job.partitions] = max(job.priority, top.get(job.partitions, 0))
        return [(priority, partitions) for partitions, priority in top.items()]

    def lease_on(self, gpu_id: GpuId) -> Lease | None:
        report = self.reports.get(gpu_id)
        return self.leases.get(report.job_id) if report else None

    def is_starting(self, lease: Lease) -> bool:
        """Slurm has started it, and its node has yet to say which GPU it got."""
        return lease.stage is LeaseStage.RUNNING and lease.id not in self.leased_gpus and not self.is_returned(lease)

    def is_returned(self, lease: Lease) -> bool:
        return self.entry(lease).returned_s is not None

    def is_borrowed(self, gpu_id: GpuId) -> bool:
        """Whether slices may be cut on the GPU. Slurm, the node and the ledger must all agree (P10)."""
        lease = self.lease_on(gpu_id)
        if not (lease and lease.stage is LeaseStage.RUNNING and gpu_id in self.gpus):
            return False
        return self.reports[gpu_id].state is LeaseState.READY and not self.is_returned(lease)

    def why_lease_ends(self, gpu_id: GpuId) -> str:
        """Why the GPU must be emptied now. Empty if its lease goes on, or if it has had none."""
        report, lease = self.reports.get(gpu_id), self.lease_on(gpu_id)
        if not report:
            return ""
        if lease and lease.was_preempted:
            return "Slurm has preempted the lease of the GPU"
        has_ended = not lease or lease.stage is LeaseStage.ENDING
        is_leaving = report.state in (LeaseState.RETURNING, LeaseState.STUCK)
        return "the lease of the GPU has ended" if has_ended or is_leaving else ""

    def setback(self, key: str) -> Setback | None:
        """The setback that is in force for a GPU's key, a node's name or a scope's digest."""
        found = self.ledger.lease_setbacks.get(key)
        return found if found and self.now_s < found.until_s else None
