"""Hides from the policy the waiting jobs that are far behind others just like them, so that a tick stays short."""

from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob

_BEYOND_FREE_SLOTS = 200
FAR_BEHIND = f"{_BEYOND_FREE_SLOTS} or more similar jobs of the same user are ahead of it"


class QueueWindow:
    """Jobs are alike if the same user has asked for the same resources, so none can start where the others cannot."""

    def __init__(self, tick: Tick, capacity: Capacity) -> None:
        slots = sum(gpu.model.whole.slots for gpu in tick.gpus.values() if gpu.model)
        self._depth = slots - sum(mask.bit_count() for mask in capacity.held.values()) + _BEYOND_FREE_SLOTS
        self._shown: dict[object, tuple[int, int]] = {}  # by kind: how many, and their lowest priority

    def shows(self, job: SlurmJob) -> bool:
        """Call it for each eligible job, oldest first."""
        if job.run or job.claim:
            return True
        ticket = job.ticket
        where = job.partitions, job.constraint, job.reservation, job.excluded, ticket.nodelist, ticket.card
        kind = job.uid, job.account, job.qos, ticket.request, job.cpus, job.ram_mib, job.limit_s, job.deadline_s, where
        count, lowest = self._shown.get(kind, (0, job.priority))
        if count >= self._depth and job.priority <= lowest:
            return False
        self._shown[kind] = count + 1, min(lowest, job.priority) if count < self._depth else lowest
        return True
