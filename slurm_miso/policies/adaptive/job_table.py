"""The snapshot's jobs as numpy arrays, so that thousands of them can be scored at once."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.growth import keeps_to_its_floor
from slurm_miso.policies.packing import Values
from slurm_miso.policies.speed.estimator import Speeds

_MAX_CACHED = 1 << 15

Flags = NDArray[np.bool_]


class RowCache:
    """A waiting job does not change from one plan to the next, so its row is computed only once."""

    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self._cached: dict[GpuModel, dict[Job, bytes]] = {}

    def table(self, jobs: Sequence[Job], model: GpuModel) -> tuple[Values, Values]:
        """The columns of `_row`, and each job's speed on each of the model's sizes."""
        cached = self._cached.setdefault(model, {})
        if len(cached) > min(4 * len(jobs), _MAX_CACHED) + len(jobs):
            cached.clear()
        rows = [
            self._row(job, model) if job.place else cached.get(job) or cached.setdefault(job, self._row(job, model))
            for job in jobs
        ]
        table = np.frombuffer(b"".join(rows)).reshape(len(jobs), -1)
        return table[:, : -len(model.profiles)].T.copy(), table[:, -len(model.profiles) :].copy()

    def _row(self, job: Job, model: GpuModel) -> bytes:
        speeds, rate, _ = self.speeds(job, model)
        if not job.resizable and job.floor.compute == job.floor.most_compute:
            # It has no size to choose. At its true speed, every job that may take a larger slice would pass it.
            speeds = tuple(float(speed > 0) for speed in speeds)
        left_s = (job.total - job.batches) / rate if job.total and rate and job.total > job.batches else math.nan
        times = job.submitted_s, job.worked_s, job.served_s, job.restart_cost_s if job.started else 0.0
        state = job.restarts, job.priority, job.resizable, job.movable, job.place is None
        limit_s = math.nan if job.resizable or job.limit_s is None else max(job.limit_s, 1.0)
        flags = job.keeps_a_slice, keeps_to_its_floor(job)
        return array("d", (*times, *state, left_s, limit_s, *flags, *speeds)).tobytes()


class JobTable:
    """The input of the three scoring steps. Each array has one row for each job, in the snapshot's order."""

    def __init__(self, snapshot: Snapshot, rules: Rules, cache: RowCache) -> None:
        self.snapshot, self.rules, self.jobs, self.estimate = snapshot, rules, snapshot.jobs, cache.speeds
        self.rows = {job.id: row for row, job in enumerate(self.jobs)}
        self.model_of = {gpu.id: gpu.model for gpu in snapshot.gpus}
        tables = {model: cache.table(self.jobs, model) for model in dict.fromkeys(self.model_of.values())}
        # A column for each size. Speeds are relative to a whole GPU, and 0 where the job's floor rules a size out.
        self.speeds = {model: speeds for model, (_, speeds) in tables.items()}
        columns = next(iter(tables.values()))[0]
        self.submitted_s, self.worked_s, self.served_s = columns[:3]
        self.restart_s = columns[3]  # 0 for a job that has not started yet
        self.restarts, self.slurm_priority = columns[4:6]
        self.resizable, self.movable, self.waiting = columns[6:9] == 1
        self.known_left_s = columns[9]  # the work left, as time on a whole GPU; NaN if unknown
        self.pinned_limit_s = columns[10]  # NaN for a resizable job, and for one with no time limit
        self.keeps_a_slice, self.keeps_to_its_floor = columns[11:13] == 1
        self.waited_s: Values = snapshot.now_s - self.submitted_s - self.worked_s
        self.overdue: Flags = self.waited_s >= rules.max_wait_s - 1e-6

    def size_of(self, place: Place) -> tuple[GpuModel, int]:
        """The model of the place's GPU, and the column of its size."""
        model = self.model_of[place.gpu_id]
        return model, model.size_of(place.profile)
