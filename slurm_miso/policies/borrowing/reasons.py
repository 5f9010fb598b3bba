"""Why a job waits, where the cause is the pool. The policy's own reasons cover the rest."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from slurm_miso.model.pool import LeaseRequest
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.borrowing.offer import Answer
from slurm_miso.policies.queue import rank_and_age


class PoolWaitReasons(Mapping[str, str]):
    """The reasons are computed on demand, and the simulator never asks for one."""

    def __init__(self, answer: Answer, requests: Sequence[LeaseRequest]) -> None:
        self._answer, self._requested = answer, {it.job_id for it in requests if not it.is_spare}

    @cached_property
    def _reasons(self) -> dict[str, str]:
        answer = self._answer
        found = {
            job_id: "a GPU is being borrowed from Slurm, and the job starts when the lease does"
            for job_id, wish in answer.wishes.items()
            if wish.place and not answer.targets.get(job_id) and not answer.shown[job_id].place
        }
        return found | {job.id: reason for job in answer.unserved if (reason := self._why_unserved(job))}

    def _why_unserved(self, job: Job) -> str:
        answer, holdings = self._answer, self._answer.holdings
        pool, nodes = holdings.pool, holdings.nodes_that_help(job)
        if nodes is not None and not nodes:
            return self._why_no_gpu_helps(job)
        if answer.unused and job.id in answer.shown and not self._requested:
            return ""
        if pool.max_leases is not None and len(holdings.leases) >= pool.max_leases:
            return f"no slice is free for this job, and the site allows only {pool.max_leases} borrowed GPUs"
        if answer.offer.nodes_to_ask_for(job) == frozenset():
            return (
                "the job has no time limit and cannot be moved, so it could delay whole-GPU jobs that are ahead of it"
            )
        ahead = pool.waiting[0] if pool.waiting and rank_and_age(pool.waiting[0]) < rank_and_age(job) else None
        behind = f" behind whole-GPU job {ahead.id}" if ahead else ""
        if job.id in self._requested:
            return f"no slice is free for this job, and a lease for it waits in Slurm's queue{behind}"
        if self._requested:
            waits = "no slice is free for this job, and it waits for Slurm to lend more GPUs"
            return f"{waits},{behind}" if behind else waits
        return ""

    def _why_no_gpu_helps(self, job: Job) -> str:
        answer, holdings = self._answer, self._answer.holdings
        has_dedicated = len(holdings.gpus) > len(holdings.leases)
        if not (job.resizable or job.preemptible or has_dedicated) and holdings.are_all_leases_preemptible:
            return "the job cannot save, and the site lets other jobs preempt the leases on borrowed GPUs"
        if holdings.is_over_quota(job):
            tightest = min(job.quotas, key=lambda name: holdings.snapshot.quotas.get(name, float("inf")))
            return f"a limit on {tightest if tightest.startswith('gres/') else 'gres/mig'} has been reached"
        if job.id in answer.shown and answer.offer.gpus:
            return ""
        return "no node that could lend a GPU suits this job and has its CPUs and RAM free"

    def __getitem__(self, job_id: str) -> str:
        return self._reasons[job_id]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reasons)

    def __len__(self) -> int:
        return len(self._reasons)
