"""Blox's three stages: admission, ordering and placement. To add an ordering or a placer, add it to its table."""

import math
from collections.abc import Callable, Sequence

from slurm_miso.simulator.published.loop import GangJob

# From the admitted jobs' demand and the cluster's size: whether to admit another job.
Admission = Callable[[int, int], bool]
Order = Callable[[GangJob, float], float]  # lowest first
Placer = Callable[[Sequence[int], int], list[int] | None]  # from each node's free GPUs, a node for each GPU


def load_based(factor: float) -> Admission:
    """Demand is checked before the next job is added, so it can exceed the limit by one job."""
    return lambda wanted, gpus: wanted <= factor * gpus + 1e-9


def admission_named(name: str) -> Admission:
    return load_based(math.inf if name == "all" else float(name))


def _attained(job: GangJob, now_s: float) -> float:
    return job.run_time_s(now_s)


def _remaining(job: GangJob, now_s: float) -> float:
    return job.remaining_s(now_s)


ORDERS: dict[str, Order] = {
    "fifo": lambda job, _: job.submit_s,
    "las": _attained,
    "srtf": _remaining,
    "tiresias": _attained,  # Blox fills its queues and never reads them
    "optimus": _remaining,
}


def _scattered(free: Sequence[int], gpus: int) -> list[int] | None:
    workers: list[int] = []
    for node, room in enumerate(free):
        if room:
            workers += [node] * min(room, gpus - len(workers))
            if len(workers) == gpus:
                return workers
    return None


def consolidated(node_size: int) -> Placer:
    def place(free: Sequence[int], gpus: int) -> list[int] | None:
        """Fills whole nodes first, and puts the remaining GPUs on the fullest node that has room for them."""
        whole, rest = divmod(gpus, node_size)
        full = [node for node, room in enumerate(free) if room == node_size][:whole]
        fitting = sorted((room, node) for node, room in enumerate(free) if room >= rest and node not in full)
        workers = [node for node in full for _ in range(node_size)] + [node for _, node in fitting[:1]] * rest
        return workers if len(workers) == gpus else None

    return place


PLACERS: dict[str, Callable[[int], Placer]] = {"scattered": lambda _: _scattered, "consolidated": consolidated}
