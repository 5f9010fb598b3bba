"""Infers a node's GPUs, CPUs and RAM. Accounting does not list them, so each is the least that the history proves."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from statistics import median_low

from slurm_miso.errors import MisoError
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.simulator.whole_site.node_use import NOTHING, Resources

_USUAL_GPUS_PER_NODE = 4
_BRIEF = 0.01  # of the history. Jobs seem to overlap for an hour when the clocks go back.
_Amount = Callable[[TraceRecord], float]


def gpus_held(job: TraceRecord) -> float:
    return job.gpus * (job.slice.share if job.slice else 1)


def peak_gpus(jobs: Sequence[TraceRecord]) -> int:
    return math.ceil(max(level for level, _ in _levels(jobs, gpus_held)) - 1e-6)


def gpus_on_a_node(jobs: Sequence[TraceRecord]) -> int:
    of_one_job = [math.ceil(job.gpus / job.nodes) for job in jobs if job.nodes and job.gpus > 1 and not job.slice]
    return max([*of_one_job, _most_on_a_node(jobs, gpus_held)]) or _USUAL_GPUS_PER_NODE


def node_size_of(jobs: Sequence[TraceRecord], gpus: int, gpus_per_node: int, given: Resources) -> tuple[Resources, str]:
    """Also returns a note. What the jobs do not record is 0, and what `given` has as 0 is inferred."""

    def size(amount: _Amount, known: int, option: str) -> int:
        if not any(map(amount, jobs)):
            return 0
        on_a_node = [amount(job) / (job.nodes or math.ceil(job.gpus / gpus_per_node)) for job in jobs]
        if known and median_low(on_a_node) > known:
            raise MisoError(f"{option} is less than most jobs of the history had on one node.")
        if known:
            return known
        on_average = _lasting_peak(jobs, amount) * gpus_per_node / max(gpus, peak_gpus(jobs))
        return math.ceil(max(*on_a_node, on_average, _most_on_a_node(jobs, amount)))

    node = Resources(
        size(lambda job: job.cpus, given.cpus, "--cpus-per-node"),
        size(lambda job: job.ram_mib, given.ram_mib, "--ram-per-node"),
    )
    if node == NOTHING:
        return node, "The history has no CPUs or RAM, so they are assumed never to run out."
    if not given.holds(node):
        return node, (
            f"Each node is taken to have {describe_node(node)}. The history shows that it has at least so much; "
            "--cpus-per-node and --ram-per-node give the real size."
        )
    return node, f"Each node has {describe_node(node)}."


def scarcest(node: Resources, jobs: Sequence[TraceRecord]) -> Resources:
    """The node's CPUs or its RAM, whichever these jobs use up first."""
    cpu_use = node.cpus and sum(job.cpus * job.duration_s for job in jobs) / node.cpus
    ram_use = node.ram_mib and sum(job.ram_mib * job.duration_s for job in jobs) / node.ram_mib
    return Resources(node.cpus * (cpu_use >= ram_use), node.ram_mib * (ram_use >= cpu_use))


def describe_node(node: Resources) -> str:
    parts = []
    if node.cpus:
        parts.append(f"{node.cpus:,} CPUs")
    if node.ram_mib:
        parts.append(f"{node.ram_mib / 1024:,.4g} GiB of RAM")
    return " and ".join(parts)


def _most_on_a_node(jobs: Sequence[TraceRecord], amount: _Amount) -> int:
    by_node = defaultdict(list)
    for job in jobs:
        if job.node:
            by_node[job.node].append(job)
    return math.ceil(max((_lasting_peak(own, amount) for own in by_node.values()), default=0) - 1e-6)


def _lasting_peak(jobs: Sequence[TraceRecord], amount: _Amount) -> float:
    levels = sorted(_levels(jobs, amount), reverse=True)
    brief_s = _BRIEF * sum(seconds for _, seconds in levels)
    so_far_s = accumulate(seconds for _, seconds in levels)
    return next(level for (level, _), seconds in zip(levels, so_far_s, strict=True) if seconds >= brief_s)


def _levels(jobs: Sequence[TraceRecord], amount: _Amount) -> list[tuple[float, float]]:
    """How much the running jobs held together, and for how long, between each start or end and the next."""
    edges = [(job.start_s, amount(job)) for job in jobs]
    edges += [(job.start_s + job.duration_s, -amount(job)) for job in jobs]
    edges.sort()
    lengths_s = (later[0] - earlier[0] for earlier, later in pairwise(edges))
    return list(zip(accumulate(change for _, change in edges), lengths_s, strict=False))
