"""Borrows GPUs from Slurm for any policy, and gives them back. docs/planner.md explains it.

forecast   when each waiting whole-GPU job can start, and on which GPUs
offer      the GPUs that the policy is shown, free ones included, and which job may use which
requests   the leases that should wait in Slurm's queue
terms      which leases are extended, shortened or ended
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
