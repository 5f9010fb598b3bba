"""Slurm's order of jobs, and how far a policy may depart from it."""

import math
from functools import cached_property
from itertools import starmap
from operator import attrgetter

from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.queue import rank, rank_from

Position = tuple[float, ...]  # a lower one comes first
_rank_facts = attrgetter("qos_depth", "tier", "priority")


class Ranking:
    """Within a tier, an overdue job comes first (promise P7), unless the site wants Slurm's order exactly."""

    def __init__(self, snapshot: Snapshot, rules: Rules) -> None:
        self._jobs, self._margin = snapshot.jobs, rules.priority_margin
        self._overdue_since_s = snapshot.now_s - rules.max_wait_s + 1e-6
        self.is_exact = rules.order == "slurm"
        self._exempts_urgent = bool(rules.kept_sizes) and not self.is_exact  # the site keeps slices for them

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {job.id: row for row, job in enumerate(self._jobs)}

    def position(self, job: Job) -> Position:
        if self.is_exact:
            return *rank(job), self._rows[job.id]
        if job.urgent and self._exempts_urgent:
            return (-math.inf, 0)
        by_qos, by_tier, by_priority = rank(job)
        return by_qos, by_tier, not self.is_overdue(job), by_priority

    def reach(self, job: Job) -> Position:
        """The last position from which another job may go before this one."""
        position = self.position(job)
        return position if self.is_exact else (*position[:-1], position[-1] * (1 - self._margin))

    def is_overdue(self, job: Job) -> bool:
        return job.submitted_s + job.worked_s <= self._overdue_since_s

    def outranks(self, job: Job, other: Job) -> bool:
        return self.position(other) > self.reach(job)

    def leaves_policy_free(self) -> bool:
        """Whether all jobs are of one tier, and their priorities are close."""
        if self.is_exact or not self._jobs:
            return not self._jobs
        ranks = list(starmap(rank_from, set(map(_rank_facts, self._jobs))))
        first, last = min(ranks), max(ranks)
        return first[:2] == last[:2] and last[2] <= first[2] * (1 - self._margin)
