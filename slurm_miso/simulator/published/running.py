"""Runs one whole-GPU scheduler on one workload, and produces its figures and output files."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path

import msgspec
import numpy as np

from slurm_miso.errors import MisoError
from slurm_miso.simulator.published.blox.statistics import write_statistics
from slurm_miso.simulator.published.choice import System
from slurm_miso.simulator.published.deepboot.usage import write_usage
from slurm_miso.simulator.published.loop import ANYWHERE, GangJob, Log, replay
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.published.tiresias.tables import write_tables
from slurm_miso.simulator.results import JOB_COLUMNS, JobTimes, summary_of, write_results
from slurm_miso.simulator.traces.records import TraceRecord
from slurm_miso.tables.rows import save_rows

_JOB_COLUMNS = (*JOB_COLUMNS, "gpus", "ran_s", "name")
_SEGMENT_COLUMNS = "job_id,start_s,end_s,gpus,nodes,kind"


class SystemRun:
    def __init__(
        self,
        system: System,
        settings: SystemSettings,
        records: Iterable[TraceRecord],
        on_finish: Callable[[], object] = lambda: None,
    ) -> None:
        self.system, self.settings, self.left_out = system, settings, 0
        self._scheduler, tracked = system.scheduler(settings), settings.tracked
        self.log: Log = replay(self._scheduler, self._admissible(records), tracked, on_finish)
        self.scored = self.log.jobs if tracked is None else self.log.jobs[tracked.start : tracked.stop]
        if not self.log.jobs:
            raise MisoError(f"every job needs more than the cluster's {settings.cluster.gpus} GPUs.")
        if not self.scored:
            raise MisoError(f"no job is tracked: the trace's jobs have the numbers 0 to {len(self.log.jobs) - 1}.")

    def _admissible(self, records: Iterable[TraceRecord]) -> Iterator[TraceRecord]:
        gpus = self.settings.cluster.gpus
        for record in records:
            if not self._scheduler.can_ever_run(record, gpus):
                self.left_out += 1
                if self.left_out > 10**6:
                    return  # an endless stream of jobs that are all too large
            elif self.system.name == "tiresias" and (record.submit_s % 1 or record.duration_s % 1):
                submit_s, duration_s = math.floor(record.submit_s), max(1, math.floor(record.duration_s))
                yield msgspec.structs.replace(record, submit_s=submit_s, duration_s=duration_s)
            else:
                yield record

    def restarts(self, job: GangJob) -> int:
        """A move counts as a restart only under DeepBoot, because the other systems move jobs at no cost."""
        return job.starts - 1 if self.system.name == "deepboot" else job.preemptions

    def figures(self) -> dict[str, float]:
        """The summary figures. Training jobs and inference requests are averaged separately."""
        requests = [job for job in self.scored if job.record.is_inference]
        jobs = [job for job in self.scored if not job.record.is_inference] or requests
        wait_s = float(np.mean([job.start_s - job.submit_s for job in jobs]))
        summary = replace(
            summary_of(self.times(jobs), self.log.plan_s),
            jobs=len(self.scored),
            makespan_s=max(job.end_s for job in self.scored) - self.scored[0].submit_s,
        )
        figures = asdict(summary) | {"mean_wait_s": wait_s, "left_out": self.left_out}
        if self.system.name == "blox":
            figures["mean_responsiveness_s"] = wait_s + self.settings.round_s
        if requests:
            mean_s = summary_of(self.times(requests)).mean_jct_s
            figures |= {"inference_requests": len(requests), "inference_mean_jct_s": mean_s}
        return figures

    def write(self, directory: Path) -> None:
        write_results(directory, _JOB_COLUMNS, self.times(self.scored), self.figures())
        save_rows(directory / "segments.csv", _SEGMENT_COLUMNS.split(","), self._segment_rows())
        if self.system.name == "tiresias":
            write_tables(directory, self.log, self.settings.cluster, self.system.rule, self.system.placement)
        elif self.system.name == "blox":
            write_statistics(directory, self.log, self.scored, self.settings)
        else:
            write_usage(directory, self.log)

    def times(self, jobs: Iterable[GangJob]) -> list[JobTimes]:
        return [
            JobTimes(
                job_id=job.record.id,
                workload=job.record.workload,
                gpus=job.gpus,
                submit_s=job.submit_s,
                duration_s=job.record.duration_s,
                start_s=job.start_s,
                end_s=job.end_s,
                restarts=self.restarts(job),
                ran_s=job.ran_s,
                name=job.record.name,
            )
            for job in jobs
        ]

    def _segment_rows(self) -> Iterator[Sequence[object]]:
        for it in sorted(self.log.segments, key=lambda it: it.start_s):
            workers = it.placement.workers
            nodes = "" if workers[0] == ANYWHERE else " ".join(f"n{node}x{n}" for node, n in Counter(workers).items())
            for kind, start_s, end_s in (("restart", it.start_s, it.ready_s), ("run", it.ready_s, it.end_s)):
                if end_s > start_s:
                    yield it.job.record.id, start_s, end_s, len(workers), nodes, kind
