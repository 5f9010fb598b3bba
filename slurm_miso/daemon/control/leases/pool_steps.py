"""The pool's two steps in a tick: one before the plan, and one after it. docs/pool.md describes the rules."""

from collections.abc import Iterator

from slurm_miso.daemon.control.leases import held_leases, lease_queue, lease_setbacks, lenders, pool_input
from slurm_miso.daemon.control.moves.protocol import gpus_of
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.geometry import GpuId
from slurm_miso.model.plan import Plan
from slurm_miso.model.snapshot import Snapshot


class PoolSteps:
    def __init__(self, tick: Tick, capacity: Capacity) -> None:
        self._tick, self._capacity = tick, capacity
        lease_setbacks.forget_old(tick)
        lease_queue.record_refusals(tick)
        held_leases.record_failures(tick)
        self._stocks = lenders.stocks(tick, self._occupied())

    def with_pool(self, snapshot: Snapshot) -> Snapshot:
        return pool_input.with_pool(self._tick, snapshot, self._stocks, self._occupied())

    def follow(self, snapshot: Snapshot, plan: Plan) -> None:
        """Call this once the plan's moves have begun, since a GPU that they use is not given back."""
        lease_queue.follow(self._tick, plan.lease_requests, self._stocks)
        held_leases.follow(self._tick, snapshot, plan, self._stocks, self._occupied())
        held_leases.preempt_stayers(self._tick, snapshot)

    def problems(self, snapshot: Snapshot) -> Iterator[Problem]:
        yield from lease_setbacks.problems(self._tick)
        yield from lease_queue.problems(self._tick)
        yield from held_leases.problems(self._tick, snapshot)

    def _occupied(self) -> set[GpuId]:
        held = {gpu_id for gpu_id, holders in self._capacity.holders.items() if holders}
        return held | self._capacity.clearing | gpus_of([leg for move in self._tick.moves for leg in move.legs])
