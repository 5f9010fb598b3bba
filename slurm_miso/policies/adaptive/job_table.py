"""The snapshot's jobs as numpy arrays, so that thousands of them can be scored at once."""

import math
import struct
from array import array
from collections.abc import Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from slurm_miso.model.geometry import GpuModel, Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job, Snapshot
from slurm_miso.policies.growth import keeps_to_its_floor
from slurm_miso.policies.packing import Values
from slurm_miso.policies.speed.estimator import Speeds

_SPARE_ROWS = 512
_lasting_facts = attrgetter(
    "floor", "rates", "like_rates", "predicted", "total", "resizable", "names_its_size", "quotas"
)
_pack_passing_facts = struct.Struct("11d").pack

Flags = NDArray[np.bool_]


def rows_where(flags: Flags) -> list[int]:
    rows: list[int] = flags.nonzero()[0].tolist()
    return rows


def in_steps(values: Values, per_doubling: int) -> Values:
    """Scores are made of rounded values, so that most GPUs' scores are the same from one plan to the next."""
    stepped: Values = np.exp2(np.rint(np.log2(values) * per_doubling) / per_doubling)
    return stepped


class RowCache:
    """What is known of a job's speed seldom changes, so its row is computed only when `_lasting_facts` do."""

    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self._cached: dict[GpuModel, dict[str, tuple[object, bytes]]] = {}

    def table(self, jobs: Sequence[Job], model: GpuModel) -> tuple[Values, Values]:
        """The columns of `_row`, and each job's speed on each of the model's sizes."""
        cached, rows = self._cached.setdefault(model, {}), []
        for job, facts in zip(jobs, map(_lasting_facts, jobs), strict=True):
            known = cached.get(job.id)
            if not known or known[0] != facts:
                known = cached[job.id] = facts, self._row(job, model)
            rows.append(known[1])
        if len(cached) > 2 * len(jobs) + _SPARE_ROWS:
            self._cached[model] = {job.id: cached[job.id] for job in jobs}
        table = np.frombuffer(b"".join(rows)).reshape(len(jobs), -1)
        return table[:, : -len(model.profiles)].T.copy(), table[:, -len(model.profiles) :].copy()

    def _row(self, job: Job, model: GpuModel) -> bytes:
        speeds, rate, _ = self.speeds(job, model)
        if not job.resizable and job.floor.compute == job.floor.most_compute:
            # It has no size to choose. At its true speed, every job that may take a larger slice would pass it.
            speeds = tuple(float(speed > 0) for speed in speeds)
        numbers = rate or math.nan, job.total or math.nan
        return array("d", (*numbers, job.resizable, keeps_to_its_floor(job), *speeds)).tobytes()


def _passing_facts(job: Job) -> bytes:
    return _pack_passing_facts(
        job.submitted_s,
        job.worked_s,
        job.served_s,
        job.batches,
        job.restart_cost_s if job.started else 0.0,
        job.restarts,
        job.priority,
        math.nan if job.limit_s is None else max(job.limit_s, 1.0),
        job.movable,
        job.place is None,
        job.keeps_a_slice,
    )


class JobTable:
    """The input of the three scoring steps. Each array has one row for each job, in the snapshot's order."""

    def __init__(self, snapshot: Snapshot, rules: Rules, cache: RowCache) -> None:
        self.snapshot, self.rules, self.jobs, self.estimate = snapshot, rules, snapshot.jobs, cache.speeds
        self.rows = {job.id: row for row, job in enumerate(self.jobs)}
        self.model_of = {(gpu.node, gpu.index): gpu.model for gpu in snapshot.gpus}
        tables = {model: cache.table(self.jobs, model) for model in dict.fromkeys(self.model_of.values())}
        # A column for each size. Speeds are relative to a whole GPU, and 0 where the job's floor rules a size out.
        self.speeds = {model: speeds for model, (_, speeds) in tables.items()}
        rate, total, resizable, keeps_to_its_floor = next(iter(tables.values()))[0]
        self.resizable, self.keeps_to_its_floor = resizable == 1, keeps_to_its_floor == 1
        columns = np.frombuffer(b"".join(map(_passing_facts, self.jobs))).reshape(len(self.jobs), -1).T.copy()
        self.submitted_s, self.worked_s, self.served_s, batches = columns[:4]
        self.restart_s = columns[4]  # 0 for a job that has not started yet
        self.restarts, self.slurm_priority = columns[5:7]
        self.limit_s = columns[7]  # NaN for a job with no time limit
        self.movable, self.waiting, self.keeps_a_slice = columns[8:] == 1
        # The work left, as time on a whole GPU; NaN if unknown.
        self.known_left_s = np.where(total > batches, (total - batches) / rate, math.nan)
        self.waited_s: Values = snapshot.now_s - self.submitted_s - self.worked_s
        self.overdue: Flags = self.waited_s >= rules.max_wait_s - 1e-6

    def size_of(self, place: Place) -> tuple[GpuModel, int]:
        """The model of the place's GPU, and the column of its size."""
        model = self.model_of[place.gpu_id]
        return model, model.size_of(place.profile)

    @cached_property
    def host_shares(self) -> Values:
        """The part of a GPU that a waiting pinned job's CPUs or RAM keep from other jobs, even on the roomiest node."""
        shares, nodes = np.zeros(len(self.jobs)), self.snapshot.nodes.values()
        cpus = max((node.cpus_per_gpu for node in nodes), default=0) or math.inf
        ram_mib = max((node.ram_mib_per_gpu for node in nodes), default=0) or math.inf
        if not nodes:
            return shares
        for row in rows_where(self.waiting & ~self.resizable):
            job = self.jobs[row]
            jobs_per_gpu = min(cpus / max(job.cpus, 1), ram_mib / max(job.ram_mib, 1))
            shares[row] = 1 / max(np.floor(jobs_per_gpu), 1)
        return shares
