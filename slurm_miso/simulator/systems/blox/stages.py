"""The three stages. To add one, add a function to its table."""

import math
from collections.abc import Callable, Sequence

from slurm_miso.simulator.systems.loop import GangJob

Admission = Callable[[int, int], bool]  # given the GPUs that admitted jobs want and that the cluster has: one more?
Order = Callable[[GangJob, float], float]  # lowest first
Placer = Callable[[Sequence[int], int], list[int] | None]  # from each node's free GPUs, a node for each GPU


def load_based(factor: float) -> Admission:
    """It looks before it adds the next job, so it can overshoot by one."""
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
        """Whole nodes for as much as is larger than a node, and the tightest node that fits for the rest."""
        whole, rest = divmod(gpus, node_size)
        full = [node for node, room in enumerate(free) if room == node_size][:whole]
        fitting = sorted((room, node) for node, room in enumerate(free) if room >= rest and node not in full)
        workers = [node for node in full for _ in range(node_size)] + [node for _, node in fitting[:1]] * rest
        return workers if len(workers) == gpus else None

    return place


PLACERS: dict[str, Callable[[int], Placer]] = {"scattered": lambda _: _scattered, "consolidated": consolidated}
