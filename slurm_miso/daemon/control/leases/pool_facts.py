"""Joins what Slurm, the nodes and the ledger say about each lease, and holds what a tick decides about them."""

from collections.abc import Iterable
from functools import cached_property

from slurm_miso.model.geometry import GpuId
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.ledger import Ledger, Setback
from slurm_miso.model.managed import ManagedGpus
from slurm_miso.model.messages import NodeReport
from slurm_miso.model.pool_listing import Lease, LeaseStage, PoolListing


class PoolFacts:
    def __init__(
        self, gpus: ManagedGpus, listing: PoolListing, nodes: Iterable[NodeReport], ledger: Ledger, now_s: float
    ) -> None:
        self.gpus, self.gpu_jobs, self._now_s = gpus, listing.gpu_jobs, now_s
        self.leases = {lease.id: lease for lease in listing.leases}
        self.reports = {(node.node, gpu.index): gpu.lease for node in nodes for gpu in node.gpus if gpu.lease}
        self.leased_gpus = {it.job_id: gpu_id for gpu_id, it in self.reports.items() if it.job_id in self.leases}
        self.records = {lease_id: it for lease_id, it in ledger.leases.items() if lease_id in self.leases}
        self.setbacks = dict(ledger.lease_setbacks)
        self.scopes = dict(ledger.lease_scopes)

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
        return lease.id in self.records and self.records[lease.id].returned_s is not None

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
        found = self.setbacks.get(key)
        return found if found and self._now_s < found.until_s else None
