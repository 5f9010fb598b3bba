"""Combines feasibility, value and priority into the scores whose sum the search maximises."""

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.policies.adaptive.feasibility import feasibility_of, has_one_restart_left
from slurm_miso.policies.adaptive.job_table import JobTable, rows_where
from slurm_miso.policies.adaptive.priority import MAX_ESCALATED, priority_of
from slurm_miso.policies.adaptive.value import value_of
from slurm_miso.policies.packing import NEVER, Values

_MIN_SCORE = 1e-5  # above the gain that the search ignores, so that no job is left waiting beside free slots
_EVICTION_RESTARTS = 0.8  # the restarts charged now for a job that is evicted and must resume later
_FIFO_EVICTION_PENALTY, _KEPT_PENALTY, _PROTECTED_PENALTY = 1e2, 1e3, 1e4
_MAX_DEFERRAL_HORIZONS = 0.22  # how soon a slice must become free for a new job to wait for it
_MAX_DEFERRED = 8


class Scores:
    """Each array has one row for each job. `staying` and `entering` have a column for each size."""

    def __init__(self, table: JobTable) -> None:
        self.table = table
        self.feasibility = feasibility_of(table)
        self.value = value_of(table)
        self.priority = priority_of(table, self.feasibility, self.value.left_s)

        self.staying: dict[GpuModel, Values] = {}  # on the slice that the job already has
        self.entering: dict[GpuModel, Values] = {}  # on any other slice; NEVER where the size is not feasible
        for model, speeds in table.speeds.items():
            self.staying[model] = np.maximum(self.priority.weights[:, None] * speeds, _MIN_SCORE)
            discounted = np.maximum(self.staying[model] * self.value.discounts[model], _MIN_SCORE)
            self.entering[model] = np.where(self.feasibility.sizes[model], discounted, NEVER)

        self.unplaced = self._eviction_scores()  # if the plan leaves the job without a slice
        self.deferred: dict[int, str] = {}  # the rows of jobs that wait for a running job to end, with that job's id
        is_kept = table.keeps_a_slice | (has_one_restart_left(table) & ~table.waiting)
        self.unplaced[is_kept] = np.minimum(self.unplaced[is_kept], -_KEPT_PENALTY)
        self._defer_new_jobs()
        for position, row in enumerate(self.priority.escalated):  # each outweighs all the jobs behind it together
            self.unplaced[row] = -_PROTECTED_PENALTY * 2 ** (MAX_ESCALATED - position)

    def _eviction_scores(self) -> Values:
        """The cost of sending each running job back to the queue. It is 0 for a job that is already waiting."""
        table, priority, running = self.table, self.priority, ~self.table.waiting
        if table.rules.order == "slurm":
            return np.where(running, NEVER, 0.0)
        if table.rules.order == "fifo":
            return np.where(running, -_FIFO_EVICTION_PENALTY, 0.0)
        # An overdue job is never evicted, except for an urgent job, since it may be running in the kept slots.
        scores = np.where(priority.protected & running, -_PROTECTED_PENALTY if priority.entitled else NEVER, 0.0)
        restart_s = table.restart_s
        scores -= running * _EVICTION_RESTARTS * priority.weights * restart_s / (self.value.horizon_s + restart_s)
        return scores

    def _defer_new_jobs(self) -> None:
        """A short wait for a slice that is about to become free is better than restarting a neighbour."""
        table = self.table
        is_new = (
            table.waiting & ~(self.priority.protected | table.keeps_a_slice) & (table.waited_s < self.value.horizon_s)
        )
        if not is_new.any():
            return
        ending = self._jobs_about_to_end()
        if not ending:
            return
        best = np.max([entering.max(axis=1) for entering in self.entering.values()], axis=0)
        for row in sorted(rows_where(is_new), key=lambda row: -best[row])[:_MAX_DEFERRED]:
            nodes = table.jobs[row].nodes
            options = (
                (self.entering[model][row, size] * nearness, job_id)
                for job_id, (node, model, size, nearness) in ending.items()
                if nearness and (nodes is None or node in nodes)
            )
            score, job_id = max(options, default=(0.0, ""))
            if score > 0:
                self.unplaced[row], self.deferred[row] = score, job_id
                del ending[job_id]

    def _jobs_about_to_end(self) -> dict[str, tuple[str, GpuModel, int, float]]:
        """Each one's node, model and size, and how near its end is: 1 for now, and 0 for too far off to wait."""
        table, limit_s, ending = self.table, _MAX_DEFERRAL_HORIZONS * self.value.horizon_s, {}
        for row in rows_where(table.known_left_s < limit_s):
            if place := table.jobs[row].place:
                model, size = table.size_of(place)
                ends_in_s = table.known_left_s[row] / max(table.speeds[model][row, size], 1e-6)
                ending[table.jobs[row].id] = place.node, model, size, max(0.0, 1 - ends_in_s / limit_s)
        return ending
