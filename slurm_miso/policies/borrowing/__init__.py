"""Borrows GPUs from Slurm for any policy, and gives them back. docs/planner.md explains it.

forecast   when each waiting whole-GPU job can start, and on which GPUs
offer      the GPUs that the policy is shown, free ones included, and which job may use which
requests   the leases that should wait in Slurm's queue
terms      which leases are extended, shortened or ended

The forecast covers the first 64 waiting whole-GPU jobs. Each *earmarks* the GPUs on which it can start, from
that time on. Jobs further back earmark any GPU as soon as it is free. One job is *ahead* of another by
tier, then priority, then submission.

A job's *due share* is its floor, and for a resizable job at least a third of a GPU. That a job could run on less must
not cost it its room.

How many leases wait: One for each free GPU that the policy would use. For jobs that still have no slice, one for each
GPU that their due shares would fill, up to 32. None for a job that a GPU would not help, such as one at its quota.

Spreading out: Running jobs move to a free GPU if the policy gains by it, and no whole-GPU job needs that GPU within
`lease_s`. That lease stands behind every other job.

A lease's first limit: What its job may need. For a resizable job, or one with no limit, at most `lease_s`.

Placing a pinned job: The lease is extended to cover the job's limit. On a GPU earmarked by a job ahead of it, that
limit must end before that job could start. A job that cannot be preempted gets no lease that can.

Placing a resizable job: It may start wherever it can stay for `horizon_s`. If its limit ends before the earmarking
job could start, it keeps the GPU to its end, as a pinned job would.

Later jobs: No job that is behind the one that has earmarked a GPU starts on it merely because the lease has time
left.

Extending: With half of `lease_s` left, to a full `lease_s`. If a job that is ahead of all the GPU's jobs has
earmarked it, only until that job could start.

A lease that cannot be extended: `save_timeout_s` and two minutes before its end, its jobs move to other GPUs, or save
and wait. While one of them cannot save, the lease is extended a minute at a time.

Packing: If a whole-GPU job could start now on GPUs that hold only resizable jobs, the ones with the fewest jobs are
emptied. That is done only if the other GPUs hold the due shares of all MIG jobs, running or waiting, and every job
keeps a slice.

Giving back: As soon as a GPU is empty and the policy has no use for it.

Neither kind of job starves the other. A waiting MIG job has a lease at its own place in Slurm's queue. A whole-GPU
job waits for the jobs ahead of it, for jobs whose limits fitted before its start, and for at most `lease_s` more.
Packing ignores rank, because a MIG job's place in the queue entitles it only to its due share.
"""

from collections import ChainMap
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.model.plan import Memory, Plan, Policy, Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.borrowing import requests, terms
from slurm_miso.policies.borrowing.forecast import Forecast
from slurm_miso.policies.borrowing.holdings import MEMORY_KEY, Holdings
from slurm_miso.policies.borrowing.offer import Answer, Offer
from slurm_miso.policies.borrowing.reasons import PoolWaitReasons
from slurm_miso.policies.definition import SizesOf, every_size


@dataclass(frozen=True)
class PoolPlanner:
    rules: Rules
    policy: Policy
    sizes: SizesOf = every_size

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        if snapshot.pool is None:
            return self.policy.plan(snapshot, memory)
        holdings = Holdings(snapshot, snapshot.pool, self.rules, memory, self.sizes)
        own_memory = {key: value for key, value in memory.items() if key != MEMORY_KEY}
        answer = self._answer(holdings, own_memory)
        lease_requests = requests.wanted(answer)
        lease_changes, review_at_s = terms.review(answer)
        made = answer.plan
        return replace(
            made,
            changes=answer.changes,
            waiting=ChainMap(PoolWaitReasons(answer, lease_requests), made.waiting),  # type: ignore[arg-type]
            wake_at_s=min((at_s for at_s in (made.wake_at_s, review_at_s) if at_s is not None), default=None),
            # What the policy notes about a plan that waits for leases would describe GPUs that we do not have.
            memory={**(own_memory if answer.on_free_gpus else made.memory), **holdings.memory(lease_changes)},
            lease_requests=lease_requests,
            lease_changes=lease_changes,
        )

    def _answer(self, holdings: Holdings, memory: Memory) -> Answer:
        """Packs jobs closer for as many whole-GPU jobs as the policy can make room for."""
        most_packed = len(holdings.pool.waiting)
        while True:
            forecast = Forecast(holdings, most_packed)
            answer = Offer(holdings, forecast).put_to(self.policy, memory)
            if not forecast.packed_for or answer.has_room_for_all():
                return answer
            most_packed = len(forecast.packed_for) // 2
            holdings.failed_packing = [holdings.now_s, forecast.room]
