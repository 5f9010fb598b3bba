"""All communication with Slurm. Callers see jobs and nodes, never command-line flags."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from slurm_miso.config import Config
from slurm_miso.model.actions import LeaseAction, Update
from slurm_miso.model.cluster import Cluster, SlurmJob
from slurm_miso.model.endings import Ending
from slurm_miso.model.one_gpu_job import OneGpuQueue
from slurm_miso.model.pool_listing import PoolListing


class Slurm(Protocol):
    """Every call raises MisoError if Slurm refuses or does not answer, though a change may still take effect."""

    def cluster(self, restore: Callable[[Sequence[SlurmJob]], Sequence[SlurmJob]] = tuple) -> Cluster:
        """Takes a fixed number of reads. `restore` finds the tickets that are not in the jobs' AdminComment."""

    def runs_on(self, node: str) -> set[tuple[str, int]]:
        """The id and run number of each MIG job that has or may have a slice on the node."""

    def update(self, update: Update) -> None: ...

    def one_gpu_queue(self, config: Config, cluster: Cluster, users: Collection[int]) -> OneGpuQueue:
        """The waiting `gpu:1` jobs of `users`. Takes one listing, and a few reads for each of a few new jobs."""

    def give_back(self, job: SlurmJob) -> None:
        """Does nothing unless the job waits with a slice in place of its own request."""

    def requeue(self, job: SlurmJob) -> None:
        """Does nothing unless the job is still running, in the same run, and gated."""

    def preempt(self, job: SlurmJob) -> None:
        """Requeues or cancels the job, as the site's rules would. Like `requeue`, it acts only on the same run."""

    def endings(self, job_ids: Collection[str]) -> Mapping[str, Ending]:
        """Of those jobs that have ended, and that slurmctld still remembers."""

    def warn(self, job: SlurmJob) -> None:
        """Sends SIGTERM to the job's steps, as Slurm does when a grace time begins."""

    def pool(self, config: Config) -> PoolListing: ...

    def change_lease(self, action: LeaseAction, config: Config) -> None: ...

    def shut_gate(self) -> None: ...
