"""How much of the leases' time held no slice, from slurmdbd's records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.slurm.limits import mig_count
from slurm_miso.slurm.shell import Shell
from slurm_miso.slurm.usage import records_between

Span = tuple[str, int, int, int]  # node, start, end, compute slices


@dataclass(frozen=True)
class LeaseUsage:
    leases: int
    gpu_hours: float
    unused_gpu_hours: float  # an hour in which 3 of 7 compute slices were cut counts as 4/7


def read_lease_usage(
    shell: Shell, lease_user: str, per_gpu: Mapping[str, int], since: datetime, until: datetime
) -> LeaseUsage:
    def spans(*filters: str, named: str = "") -> Iterator[Span]:
        for node, start, elapsed, tres, name in records_between(
            shell, since, until, "NodeList,Start,ElapsedRaw,AllocTRES,JobName", *filters
        ):
            if start.isdecimal() and tres and named in ("", name):
                yield node, int(start), int(start) + int(elapsed), mig_count(tres) or 0

    leases = list(spans(f"--user={lease_user}", named=LEASE_NAME))
    return lease_usage(leases, spans("--allusers") if leases else (), per_gpu)


def lease_usage(leases: list[Span], jobs: Iterable[Span], slices_per_gpu: Mapping[str, int]) -> LeaseUsage:
    """Slurm records only a slice's node, so a slice on a dedicated GPU also counts as using a lease there."""
    steps: defaultdict[str, list[tuple[int, float]]] = defaultdict(list)
    for node, start_s, end_s, _ in leases:
        steps[node] += (start_s, 1.0), (end_s, -1.0)
    for node, start_s, end_s, compute in (it for it in jobs if it[0] in steps):
        share = compute / slices_per_gpu.get(node, 7)
        steps[node] += (start_s, -share), (end_s, share)
    unused_s = 0.0
    for changes in steps.values():
        idle_gpus = 0.0
        for (at_s, change), (next_s, _) in pairwise(sorted(changes)):
            idle_gpus += change
            unused_s += max(0.0, idle_gpus) * (next_s - at_s)
    leased_s = sum(end_s - start_s for _, start_s, end_s, _ in leases)
    return LeaseUsage(len(leases), round(leased_s / 3600, 6), round(unused_s / 3600, 6))
