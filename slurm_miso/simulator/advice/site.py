"""Infers a site's GPUs from its job history, and selects the window of jobs to replay."""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from msgspec import structs

from slurm_miso import catalogue
from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.words import counted
from slurm_miso.simulator.assumptions import whole_gpu_reason
from slurm_miso.simulator.traces.formats import OWN, SITE
from slurm_miso.simulator.traces.records import MAX_GPUS, History, TraceRecord
from slurm_miso.simulator.workload import in_order

_MODEL_OF_TYPE = (
    (r"a100.*80|a100l|80.*a100", "A100-80GB"),
    (r"a100", "A100-40GB"),
    (r"a30(?!\d)", "A30"),
    (r"h100.*nvl", "H100-NVL"),
    (r"h100", "H100-80GB"),
    (r"h200", "H200"),
    (r"b200", "B200"),
    (r"rtx.?pro.?6000", "RTX-PRO-6000"),
)
_NO_MIG = "ran on GPUs without MIG"
_USUAL_GPUS_PER_NODE = 4


@dataclass(frozen=True)
class ReplayWindow:
    """Which consecutive jobs to replay."""

    jobs: int = 1000
    busyness: float = 0.5  # 0 selects the window with the lowest load, and 1 the highest


@dataclass(frozen=True)
class SiteWorkload:
    gpus: int
    model: GpuModel
    history: Sequence[TraceRecord]
    replayed: Sequence[TraceRecord]  # the jobs that were running when the window began, then the window's jobs
    scored: frozenset[str]  # the ids of the window's own jobs
    notes: tuple[str, ...]
    gpus_per_node: int = 1
    names_curves: bool = False  # whether the format gives each job the name of a profile
    path: Path = Path("the history")

    def whole_gpu_reason(self, job: TraceRecord) -> str:
        return _NO_MIG if job.gpus == 1 and catalogue.lacks_mig(job.gpu_type) else whole_gpu_reason(job, self.model)

    def has_curves_in(self, profiles: Container[str]) -> bool:
        return self.names_curves and all(job.workload in profiles for job in self.history if job.workload)

    def stretch(self, sample: ReplayWindow) -> "SiteWorkload":
        """A part of the jobs that are replayed."""
        already_running, window = _select_window(list(self.replayed), sample)
        return replace(self, replayed=[*already_running, *window], scored=frozenset(job.id for job in window))

    def shares(self) -> dict[str, float]:
        """The share of all GPU time for each reason to need whole GPUs. The key "" holds the share that has none."""
        seconds: dict[str, float] = {"": 0.0}
        for job in self.history:
            reason = self.whole_gpu_reason(job)
            seconds[reason] = seconds.get(reason, 0.0) + gpu_seconds(job)
        return {reason: it / sum(seconds.values()) for reason, it in seconds.items()}

    def confirmed_share(self) -> float:
        """The share of all GPU time that a recorded slice, or recorded memory, shows to fit a slice."""
        fitting = (job for job in self.history if (job.slice or job.memory_mib) and not self.whole_gpu_reason(job))
        return sum(map(gpu_seconds, fitting)) / sum(map(gpu_seconds, self.history))


def gpus_held(job: TraceRecord) -> float:
    return job.gpus * (job.slice.share if job.slice else 1)


def gpu_seconds(job: TraceRecord) -> float:
    return job.gpu_seconds or gpus_held(job) * job.duration_s


def site_of(
    history: History,
    gpus: int | None,
    model_name: str | None,
    partitions: Sequence[str],
    sample: ReplayWindow | None,
    gpus_per_node: int | None = 1,
) -> SiteWorkload:
    """With no `sample`, all of the history is replayed. What else is None is inferred, and a note says so."""
    jobs, notes = _in_partitions(in_order(history), partitions), history.remarks()
    model = catalogue.gpu_model(model_name or _usual_model(jobs))
    if not model_name:
        notes.append(f"The GPUs are assumed to be {model.name}; --gpu-model changes that.")
    per_node = min(gpus_per_node or _largest_node(jobs), gpus or MAX_GPUS)
    if not gpus:
        gpus = max(_peak_gpus(jobs), *(gpus_taken(job.gpus, per_node) for job in jobs))
        notes.append(f"The cluster is assumed to have {counted(gpus, 'GPU')}, its peak use; --gpus sets it.")
    if not gpus_per_node and any(job.gpus > 1 for job in jobs):
        notes.append(f"Each node is assumed to have {counted(per_node, 'GPU')}; --gpus-per-node changes that.")
    fitting = [job for job in jobs if gpus_taken(job.gpus, per_node) <= gpus]
    if not fitting:
        raise MisoError(f"every job of {history.path} needs more than {gpus} GPUs.")
    if len(fitting) < len(jobs):
        notes.append(f"The replay leaves out {counted(len(jobs) - len(fitting), 'job')} larger than the cluster.")
    already_running, window = _select_window(fitting, sample) if sample else ([], fitting)
    if sample and len(window) < len(fitting):
        notes.append(
            f"The figures cover {len(window):,} consecutive jobs of {len(fitting):,}, plus the "
            f"{len(already_running):,} that were already running. This period is busier than {sample.busyness:.0%} "
            "of such periods, and others will give other results: see --jobs and --busyness."
        )
    replayed, scored = [*already_running, *window], frozenset(job.id for job in window)
    names_curves = history.format in (OWN, SITE)
    return SiteWorkload(gpus, model, jobs, replayed, scored, tuple(notes), per_node, names_curves, history.path)


def gpus_taken(gpus: int, per_node: int) -> int:
    """A job too large for one node takes whole nodes."""
    return gpus if gpus <= per_node else math.ceil(gpus / per_node) * per_node


def _largest_node(jobs: Sequence[TraceRecord]) -> int:
    on_one_node = (math.ceil(job.gpus / job.nodes) for job in jobs if job.nodes and job.gpus > 1 and not job.slice)
    return max(on_one_node, default=_USUAL_GPUS_PER_NODE)


def _in_partitions(jobs: list[TraceRecord], partitions: Sequence[str]) -> list[TraceRecord]:
    present = sorted({job.partition for job in jobs} - {""})
    for name in partitions:
        if name not in present:
            raise unknown_choice("partition", name, present) if present else MisoError("the history has no partitions.")
    return [job for job in jobs if job.partition in partitions] if partitions else jobs


def _usual_model(jobs: Sequence[TraceRecord]) -> str:
    for gpu_type, _ in Counter(job.gpu_type for job in jobs).most_common():
        for pattern, name in _MODEL_OF_TYPE:
            if re.search(pattern, gpu_type):
                return name
    return catalogue.DEFAULT_MODEL


def _start_s(job: TraceRecord) -> float:
    return job.submit_s + (job.wait_s or 0)


def _peak_gpus(jobs: Sequence[TraceRecord]) -> int:
    edges = [(_start_s(job), gpus_held(job)) for job in jobs]
    edges += [(_start_s(job) + job.duration_s, -gpus_held(job)) for job in jobs]
    return math.ceil(max(accumulate(change for _, change in sorted(edges))) - 1e-6)


def _select_window(jobs: list[TraceRecord], sample: ReplayWindow) -> tuple[list[TraceRecord], list[TraceRecord]]:
    """Returns the jobs that were running when the window began, and the window's own jobs.

    The former have only their remaining time. Times are shifted so that the window starts at 0.
    """
    count = sample.jobs

    def load(first: int) -> float:
        window = jobs[first : first + count]
        return sum(map(gpu_seconds, window)) / max(1.0, window[-1].submit_s - window[0].submit_s)

    firsts = sorted(range(0, max(1, len(jobs) - count + 1), count), key=load)
    first = firsts[round(sample.busyness * (len(firsts) - 1))]
    origin_s = jobs[first].submit_s
    already_running = [
        structs.replace(job, submit_s=0.0, duration_s=_start_s(job) + job.duration_s - origin_s)
        for job in jobs[:first]
        if _start_s(job) <= origin_s < _start_s(job) + job.duration_s
    ]
    return already_running, [
        structs.replace(job, submit_s=job.submit_s - origin_s) for job in jobs[first : first + count]
    ]
