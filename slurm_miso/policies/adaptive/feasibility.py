"""Step 1: what each job may be given. These are hard limits, and no score can outweigh them.

The search checks the limits that depend on the layout: slots, nodes, CPUs and RAM.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from slurm_miso.model.geometry import GpuId, GpuModel, Place
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.adaptive import kept_slices
from slurm_miso.policies.adaptive.job_table import Flags, JobTable, rows_where
from slurm_miso.policies.growth import last_restart
from slurm_miso.policies.packing import Values

RESERVED_SHARE = 0.2  # of the GPUs, kept for later jobs before a pinned job may have more than it needs
_LAST_SPEED, _LAST_SPEED_FROM_QUEUE = (
    0.9,
    0.6,
)  # the least part of its best speed for which a job spends its last restart
_GPUS_PER_ARRIVAL = 1.0  # the reserve is larger while jobs keep arriving
_LEAST_RESERVE = 0.5  # GPUs, where that share is less than one GPU


@dataclass(frozen=True)
class Feasibility:
    sizes: dict[GpuModel, Flags]  # for each job and size, whether the job may start on that size
    may_move: Flags  # whether this plan may change the job's place
    kept_slots: dict[GpuId, int]  # the slots that the site keeps for urgent jobs
    barred_from_kept: set[int]  # the rows of the jobs that must stay out of those slots


def feasibility_of(table: JobTable) -> Feasibility:
    rules = table.rules
    kept_slots = kept_slices.kept_slots(tuple(table.model_of.items()), rules.kept_sizes) if rules.kept_sizes else {}
    return Feasibility(
        sizes={model: _feasible_sizes(table, model) for model in table.speeds},
        may_move=table.waiting | (table.movable & table.resizable & (table.restarts < rules.max_restarts)),
        kept_slots=kept_slots,
        barred_from_kept=_barred_from_kept(table) if kept_slots else set(),
    )


def _feasible_sizes(table: JobTable, model: GpuModel) -> Flags:
    feasible = table.speeds[model] > 0
    if not table.rules.pinned_may_grow:  # a pinned job cannot be shrunk later, so it gets only its smallest size
        feasible &= table.resizable[:, None] | (feasible.cumsum(axis=1) == 1)
    elif (table.waiting & ~table.resizable).any():
        feasible &= ~table.keeps_to_its_floor[:, None] | (feasible.cumsum(axis=1) == 1)
        shares = np.array([profile.slots / model.whole.slots for profile in model.profiles])
        feasible &= shares <= _largest_shares(table, shares, feasible)[:, None] + 1e-6
    if (is_last := has_one_restart_left(table)).any():
        speeds, least = table.speeds[model], np.where(table.waiting, _LAST_SPEED_FROM_QUEUE, _LAST_SPEED)
        feasible &= speeds >= (is_last * least * speeds.max(axis=1))[:, None]
    if table.snapshot.quotas:
        most_compute = np.array([_most_compute(table, job) for job in table.jobs])
        feasible &= np.array([profile.compute for profile in model.profiles]) <= most_compute[:, None]
    return feasible


def has_one_restart_left(table: JobTable) -> Flags:
    rules = table.rules
    return np.asarray(table.resizable & (table.restarts >= last_restart(rules)) & (table.restarts < rules.max_restarts))


def _largest_shares(table: JobTable, shares: Values, feasible: Flags) -> Values:
    """The most of a GPU that each job may start on.

    Waiting pinned jobs share out, the shortest first, what is left after every job's floor and a reserve.
    """
    snapshot, is_limited = table.snapshot, table.waiting & ~table.resizable
    needs = np.where(feasible.any(axis=1), shares[feasible.argmax(axis=1)], 0.0)
    rows = np.flatnonzero(is_limited & ~table.keeps_to_its_floor)
    needs[rows] = np.where(needs[rows] > 0, np.maximum(needs[rows], table.host_shares[rows]), 0.0)
    running = rows_where(~table.resizable & ~table.waiting)
    places = filter(None, [table.jobs[row].place for row in running])
    needs[running] = [_slot_share(place, table.model_of[place.node, place.gpu]) for place in places]
    reserved_gpus = int(RESERVED_SHARE * snapshot.gpu_count)
    is_contested = snapshot.pool and snapshot.pool.waiting
    reserve = max(reserved_gpus or _LEAST_RESERVE, _GPUS_PER_ARRIVAL * _recent_arrivals(table))
    spare = 0.0 if is_contested else snapshot.gpu_count - reserve - needs.sum()
    # Among many GPUs, half of one is too little to hold other jobs up, so the scores alone decide up to that.
    largest = np.where(is_limited, np.maximum(needs, 0.5 if reserved_gpus and not is_contested else 0.0), 1.0)
    for row in rows[np.argsort(table.limit_s[rows], kind="stable")].tolist():
        if spare < shares[0]:
            break
        granted = shares[shares <= needs[row] + spare + 1e-6].max() if needs[row] else 0.0
        largest[row], spare = max(largest[row], granted), spare - (granted - needs[row])
    return largest


@lru_cache(maxsize=1 << 14)
def _slot_share(place: Place, model: GpuModel) -> float:
    return place.billed_profile(model).slots / model.whole.slots


def _recent_arrivals(table: JobTable) -> float:
    """How often jobs have come lately, before those that are being placed. Jobs that came together count once."""
    ages_s = table.snapshot.now_s - np.unique(table.submitted_s[~table.waiting])
    return float(np.exp(-np.maximum(ages_s, 0) / (2 * table.rules.horizon_s)).sum())


def _most_compute(table: JobTable, job: Job) -> float:
    """What the job holds now, plus what is left under its tightest limit on gres/mig."""
    left = min((table.snapshot.quotas.get(name, np.inf) for name in job.quotas), default=np.inf)
    return max(left, 0) + (job.place.slice_profile(table.model_of[job.place.gpu_id]).compute if job.place else 0)


def _barred_from_kept(table: JobTable) -> set[int]:
    """An overdue job may always use the kept slots, or a large pinned job could starve."""
    rows = {row for row, job in enumerate(table.jobs) if not kept_slices.may_use_kept_slots(job, table.rules)}
    return rows - set(rows_where(table.overdue))
