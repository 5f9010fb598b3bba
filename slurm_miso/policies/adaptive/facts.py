"""Jobs as rows of numbers. A waiting job does not change from plan to plan, so its row is worked out once."""

import math
from array import array
from collections.abc import Sequence

import numpy as np

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Job
from slurm_miso.policies.packing import Values
from slurm_miso.speed.estimator import Speeds

_MOST_KEPT = 1 << 15


class Facts:
    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self._kept: dict[GpuModel, dict[Job, bytes]] = {}

    def table(self, jobs: Sequence[Job], model: GpuModel) -> tuple[Values, Values]:
        """The columns of `_row`, and each job's speeds."""
        kept = self._kept.setdefault(model, {})
        if len(kept) > min(4 * len(jobs), _MOST_KEPT) + len(jobs):
            kept.clear()
        rows = [
            self._row(job, model) if job.place else kept.get(job) or kept.setdefault(job, self._row(job, model))
            for job in jobs
        ]
        table = np.frombuffer(b"".join(rows)).reshape(len(jobs), -1)
        return table[:, : -len(model.profiles)].T.copy(), table[:, -len(model.profiles) :].copy()

    def _row(self, job: Job, model: GpuModel) -> bytes:
        speeds, rate, _ = self.speeds(job, model)
        left_s = (job.total - job.batches) / rate if job.total and rate and job.total > job.batches else math.nan
        times = job.submitted_s, job.worked_s, job.served_s, job.restart_cost_s * job.started
        state = job.restarts, job.priority, job.resizable, job.movable, job.place is None
        return array("d", (*times, *state, left_s, *speeds)).tobytes()
