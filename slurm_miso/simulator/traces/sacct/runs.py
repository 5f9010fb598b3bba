"""Joins the runs that `sacct --duplicates` lists into jobs."""

import re
from functools import lru_cache
from typing import NamedTuple

from slurm_miso.model.lease import LEASE_NAME
from slurm_miso.model.words import counted
from slurm_miso.simulator.traces.records import LEASE, NEVER_RAN, NO_GPU, NOT_ENDED, History, TraceRecord
from slurm_miso.simulator.traces.sacct.jobstats import use_in
from slurm_miso.simulator.traces.sacct.tres import Allocation

_UNFINISHED = ("PENDING", "RUNNING", "SUSPENDED")
_FAILED = ("FAILED", "OUT_OF_MEMORY")
_NO_GPU_TRES = (
    "No job has a GPU in its AllocTRES. If the site has GPUs, Slurm is not recording them: "
    "add gres/gpu to AccountingStorageTRES in slurm.conf."
)
_ONLY_SLICES = (
    "The export shows slurm-miso's slices but no gres/gpu, so any job on whole GPUs is missing. "
    "Add gres/gpu to AccountingStorageTRES in slurm.conf."
)
_ONE_NODE = re.compile(r"[\w.-]{1,80}")
_MAX_REQUEUE_GAP_S = 30 * 86400.0


@lru_cache(maxsize=4096)
def _deduplicated(text: str) -> str:
    """Returns one shared object for a name that many jobs have. sys.intern would also keep every rare name."""
    return text


class SacctRun(NamedTuple):
    job_id: str
    submit_s: float
    start_s: float | None
    elapsed_s: float | None  # None until it has ended
    state: str
    allocation: Allocation
    name: str
    partition: str
    limit_s: float | None = None
    admin_comment: str = ""
    user: str = ""
    node_list: str = ""


class RunMerger:
    def __init__(self, history: History) -> None:
        self._history = history
        self._jobs: dict[str, TraceRecord] = {}
        self._left_out: dict[str, str] = {}
        self._starts: dict[str, set[float]] = {}  # only of jobs that come more than once
        self._has_gpu_tres = self._has_whole_gpus = self._has_batch_steps = False
        self._measured_s: dict[str, float] = {}  # for how long `mean_use` was measured
        self._empty_summaries = 0

    def add(self, run: SacctRun) -> None:
        job_id, given = run.job_id, run.allocation
        self._has_gpu_tres |= given.gpus > 0
        self._has_whole_gpus |= given.gpus > 0 and not given.is_our_slice
        job = self._jobs.get(job_id)
        if job and run.submit_s > job.submit_s + (job.wait_s or 0) + job.duration_s + _MAX_REQUEUE_GAP_S:
            self._history.records.append(self._jobs.pop(job_id))  # Slurm's ids have wrapped round
            job = None
        if run.name == LEASE_NAME:
            self._left_out[job_id] = LEASE
        elif run.start_s is None or run.state == "PENDING":
            self._left_out[job_id] = NOT_ENDED if job and run.state == "PENDING" else NEVER_RAN
        elif not given.gpus:
            self._left_out[job_id] = NO_GPU
        elif run.elapsed_s is None or run.state in _UNFINISHED:
            if not (job and self._has_run(job, run.start_s)):
                self._left_out[job_id] = NOT_ENDED
        elif job and self._has_run(job, run.start_s):
            pass  # exports of two periods overlap
        else:
            self._left_out.pop(job_id, None)
            job = self._jobs[job_id] = self._joined(job, run, run.start_s, run.elapsed_s)
            job.has_failed = run.state in _FAILED
            if run.admin_comment and given.gpus == 1:
                self._add_jobstats(job, run.admin_comment, run.elapsed_s)

    def _add_jobstats(self, job: TraceRecord, comment: str, elapsed_s: float) -> None:
        if not (used := use_in(comment)):
            return
        self._empty_summaries += used == (None, None)
        if used.memory_mib:
            job.memory_mib = max(job.memory_mib or 0.0, used.memory_mib)
        if used.mean_use is not None and elapsed_s:
            before_s = 0.0 if job.mean_use is None else self._measured_s[job.id]
            job.mean_use = ((job.mean_use or 0.0) * before_s + used.mean_use * elapsed_s) / (before_s + elapsed_s)
            self._measured_s[job.id] = before_s + elapsed_s

    def add_step(self, job_id: str, memory_mib: float, utilisation: float, is_batch: bool) -> None:
        """Slurm records 0 when it could not measure, so a memory use of 0 is ignored."""
        self._has_batch_steps |= is_batch
        if not (job := self._jobs.get(job_id)):
            return
        job.may_route |= is_batch
        if memory_mib:
            job.memory_mib = max(job.memory_mib or 0.0, memory_mib)
            job.utilisation = min(1.0, max(job.utilisation or 0.0, utilisation)) or None

    def finish(self) -> History:
        history = self._history
        for job_id, reason in self._left_out.items():
            if reason == NOT_ENDED or job_id not in self._jobs:
                self._jobs.pop(job_id, None)
                history.skip(reason)
        history.records.extend(self._jobs.values())
        if not self._has_batch_steps:  # the export leaves out steps, so any job may be a batch job
            for job in history.records:
                job.may_route = True
        if history.jobs and not self._has_gpu_tres:
            history.notes.append(_NO_GPU_TRES)
        elif not self._has_whole_gpus and (history.skipped[NO_GPU] or history.skipped[LEASE]):
            history.notes.append(_ONLY_SLICES)
        if self._empty_summaries:
            runs = counted(self._empty_summaries, "run")
            history.notes.append(f"The jobstats summary of {runs} is cut off, damaged or without GPU figures.")
        return history

    def _has_run(self, job: TraceRecord, start_s: float) -> bool:
        return start_s in self._starts.setdefault(job.id, {job.submit_s + (job.wait_s or 0)})

    def _joined(self, job: TraceRecord | None, run: SacctRun, start_s: float, elapsed_s: float) -> TraceRecord:
        given, submit_s = run.allocation, min(run.submit_s, start_s)
        if job is None:
            return TraceRecord(
                run.job_id,
                submit_s,
                elapsed_s,
                given.gpus,
                elapsed_s if given.share == 1 else elapsed_s * given.share,  # one object fewer for most jobs
                name=_deduplicated(run.name[:80]),
                wait_s=start_s - submit_s,
                slice=given.slice,
                gpu_type=given.gpu_type,
                partition=_deduplicated(run.partition),
                limit_s=run.limit_s,
                nodes=given.nodes,
                may_route=False,
                user=_deduplicated(run.user[:80]),
                node=_deduplicated(run.node_list) if _ONE_NODE.fullmatch(run.node_list) else "",
                cpus=given.cpus,
                ram_mib=given.ram_mib,
            )
        self._starts[job.id].add(start_s)
        job.node = ""
        job.submit_s = min(job.submit_s, submit_s)
        job.wait_s = min(self._starts[job.id]) - job.submit_s
        if elapsed_s > job.duration_s:  # a replay uses the allocation that the job had for most of its time
            job.gpus, job.slice, job.gpu_type, job.nodes = given.gpus, given.slice, given.gpu_type, given.nodes
            job.cpus, job.ram_mib = given.cpus, given.ram_mib
        job.duration_s += elapsed_s
        job.gpu_seconds += elapsed_s * given.share
        return job
