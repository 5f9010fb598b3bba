"""Step 3: who goes first. Each job gets a weight, and a few jobs are escalated above all weights."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.adaptive import kept_slices
from slurm_miso.policies.adaptive.feasibility import Feasibility
from slurm_miso.policies.adaptive.job_table import Flags, JobTable, in_steps, rows_where
from slurm_miso.policies.packing import Values

MAX_ESCALATED = 8
_SHORT_JOB_EXPONENT = 0.33  # a job's weight falls with this power of its remaining work
_MIN_WORK_HORIZONS = 0.005  # added to the remaining work, which also bounds the gain from reporting a false total
_LOWER_QUEUE_WEIGHT = 0.25  # under `las`, each queue's weight as a fraction of the weight of the queue above
_MIN_GITTINS_SAMPLES = 20
_MIN_WEIGHT = 1e-3
_WEIGHT_STEPS = 16


@dataclass(frozen=True)
class Priority:
    weights: Values
    entitled: list[int]  # the rows of the waiting urgent jobs that are entitled to the kept slots
    protected: Flags  # overdue and entitled jobs, which must get a slice and then keep one
    escalated: list[int]  # the rows of the first few protected jobs that wait, in the order in which they must start
    next_overdue_s: float | None  # when the next waiting job becomes overdue


def priority_of(table: JobTable, feasibility: Feasibility, left_s: Values) -> Priority:
    weights = _order_weights(table, left_s) * np.sqrt(table.slurm_priority / table.slurm_priority.max())
    weights = in_steps(np.maximum(weights, _MIN_WEIGHT), _WEIGHT_STEPS)
    entitled = kept_slices.entitled_rows(table.snapshot, table.rules) if feasibility.kept_slots else []
    protected = table.overdue.copy()
    protected[entitled] = True
    escalated = _escalated(table, feasibility, [*entitled, *rows_where(table.waiting & protected)])
    until_overdue_s = (table.rules.max_wait_s - table.waited_s)[table.waiting & ~protected]
    next_overdue_s = table.snapshot.now_s + float(until_overdue_s.min()) if len(until_overdue_s) else None
    return Priority(weights, entitled, protected, escalated, next_overdue_s)


def _escalated(table: JobTable, feasibility: Feasibility, candidates: list[int]) -> list[int]:
    """A job that none of its nodes can hold is skipped, so that it does not take another job's turn."""
    if not candidates:
        return []
    nodes_with: dict[GpuModel, set[str]] = {}
    for (node, _), model in table.model_of.items():
        nodes_with.setdefault(model, set()).add(node)
    escalated: list[int] = []
    for row in dict.fromkeys(candidates):
        allowed = table.jobs[row].nodes
        suitable = (nodes for model, nodes in nodes_with.items() if feasibility.sizes[model][row].any())
        if any(allowed is None or not allowed.isdisjoint(nodes) for nodes in suitable):
            escalated.append(row)
            if len(escalated) == MAX_ESCALATED:
                break
    return escalated


def _order_weights(table: JobTable, left_s: Values) -> Values:
    """The weights under the configuration's `order`, before Slurm's priority is applied."""
    rules, snapshot = table.rules, table.snapshot
    left = left_s / rules.horizon_s + _MIN_WORK_HORIZONS
    match rules.order:
        case "worth" | "slurm":
            return left**-_SHORT_JOB_EXPONENT
        case "shortest":
            return 1 / left
        case "fifo":
            positions = np.argsort(np.argsort(-table.slurm_priority, kind="stable"))
            return np.asarray(1 / np.sqrt(1 + positions / snapshot.gpu_count))
        case "gittins" if len(snapshot.lengths_s) >= _MIN_GITTINS_SAMPLES:
            lengths_s, indexes = _gittins(snapshot.lengths_s, rules.las_limits_s[0])
            own = indexes[np.searchsorted(lengths_s, table.served_s, "right")]
            # Long jobs are the last to enter the samples, so a job that has outlived them all still gets some weight.
            return np.asarray(np.maximum(np.sqrt(own / indexes.max()), _LOWER_QUEUE_WEIGHT))
    return np.asarray(_LOWER_QUEUE_WEIGHT ** np.searchsorted(sorted(rules.las_limits_s), table.served_s, "right"))


@lru_cache(maxsize=2)
def _gittins(samples_s: tuple[float, ...], quantum_s: float) -> tuple[Values, Values]:
    """The sorted job lengths, and the Gittins index of a job that has outlived 0, 1, 2 or more of them.

    The index is the chance of ending within one quantum, divided by the expected GPU time spent in that quantum.
    """
    lengths_s = np.sort(samples_s)
    count, served_s = len(lengths_s), np.append(0.0, lengths_s[:-1])
    outlived, within = np.arange(count), np.searchsorted(lengths_s, served_s + quantum_s, "right")
    sums_s = np.append(0.0, lengths_s.cumsum())
    cost_s = sums_s[within] - sums_s[outlived] - (within - outlived) * served_s + (count - within) * quantum_s
    return lengths_s, np.append((within - outlived) / np.maximum(cost_s, 1.0), 0.0) + 1e-12
