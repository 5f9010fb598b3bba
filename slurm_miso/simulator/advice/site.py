"""Infers a site from its job history."""

import math
import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from slurm_miso import catalogue
from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.words import counted
from slurm_miso.simulator.assumptions import use_at_most, whole_gpu_reason
from slurm_miso.simulator.kinds import Kinds, add_kinds
from slurm_miso.simulator.traces.formats import OWN, SITE
from slurm_miso.simulator.traces.records import MAX_GPUS, History, TraceRecord
from slurm_miso.simulator.whole_site.node_size import gpus_held, gpus_on_a_node, node_size_of, peak_gpus
from slurm_miso.simulator.whole_site.node_use import NOTHING, Resources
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
_AMPERE = ("A100", "A30")  # these have no GPM
NO_MIG = "ran on GPUs without MIG"


@dataclass(frozen=True)
class Given:
    """What the user has said of the cluster. The rest is inferred, and a note says so."""

    gpus: int | None = None
    gpus_per_node: int | None = None
    gpu_model: str | None = None
    node_size: Resources = NOTHING
    partitions: Sequence[str] = ()


@dataclass(frozen=True)
class SiteWorkload:
    path: Path
    history: Sequence[TraceRecord]  # in order of submission, without the jobs that are larger than the cluster
    origin_s: float | None  # the Unix time that the jobs count from; None if the history has no dates
    gpus: int
    model: GpuModel
    gpus_per_node: int
    node_size: Resources
    is_node_size_inferred: bool
    kinds: Kinds
    names_curves: bool  # whether each job has the name of one of the profiles
    notes: tuple[str, ...]

    @property
    def gives_work_rate(self) -> bool:
        return self.model.name.partition("-")[0] not in _AMPERE

    def must_guess_use(self, jobs: Sequence[TraceRecord]) -> bool:
        """Without a rate of work, routing goes by a job's use of the GPU."""
        return not self.gives_work_rate and any(it.kind and it.mean_use is None and not use_at_most(it) for it in jobs)

    def whole_gpu_reason(self, job: TraceRecord) -> str:
        if job.gpus == 1 and catalogue.lacks_mig(job.gpu_type):
            return NO_MIG
        if job.gpus == 1 and self.names_curves and not job.workload:
            return "name no workload"
        return whole_gpu_reason(job, self.model)

    def day(self, at_s: float) -> str:
        if self.origin_s is None:
            return f"day {int(at_s // 86400) + 1}"
        return datetime.fromtimestamp(self.origin_s + at_s, UTC).date().isoformat()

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


def gpu_seconds(job: TraceRecord) -> float:
    return job.gpu_seconds or gpus_held(job) * job.duration_s


def gpus_taken(gpus: int, per_node: int) -> int:
    """A job too large for one node takes whole nodes."""
    return gpus if gpus <= per_node else math.ceil(gpus / per_node) * per_node


def model_of(history: History, given: Given) -> GpuModel:
    if given.gpu_model:
        return catalogue.gpu_model(given.gpu_model)
    types = Counter(job.gpu_type for job in _in_partitions(history.records, given.partitions))
    names = (name for it, _ in types.most_common() for pattern, name in _MODEL_OF_TYPE if re.search(pattern, it))
    return catalogue.gpu_model(next(names, catalogue.DEFAULT_MODEL))


def site_of(history: History, given: Given, profiles: Container[str]) -> SiteWorkload:
    jobs, notes = _in_partitions(in_order(history), given.partitions), history.remarks()
    model = model_of(history, given)
    if not given.gpu_model:
        notes.append(f"The GPUs are assumed to be {model.name}; --gpu-model changes that.")
    per_node = min(given.gpus_per_node or gpus_on_a_node(jobs), given.gpus or MAX_GPUS)
    gpus = given.gpus or max(peak_gpus(jobs), *(gpus_taken(job.gpus, per_node) for job in jobs))
    if not given.gpus:
        notes.append(f"The cluster is assumed to have {counted(gpus, 'GPU')}, its peak use; --gpus sets it.")
    per_node = min(per_node, gpus)
    fitting = [job for job in jobs if gpus_taken(job.gpus, per_node) <= gpus]
    if not fitting:
        raise MisoError(f"every job of {history.path} needs more than {gpus} GPUs.")
    if len(fitting) < len(jobs):
        notes.append(f"The replay leaves out {counted(len(jobs) - len(fitting), 'job')} larger than the cluster.")
    node_size, note = node_size_of(fitting, gpus, per_node, given.node_size)
    if not given.gpus_per_node and (node_size != NOTHING or any(job.gpus > 1 for job in jobs)):
        notes.append(f"Each node is assumed to have {counted(per_node, 'GPU')}; --gpus-per-node changes that.")
    return SiteWorkload(
        path=history.path,
        history=fitting,
        origin_s=min(job.submit_s for job in history.records) if history.is_dated else None,
        gpus=gpus,
        model=model,
        gpus_per_node=per_node,
        node_size=node_size,
        is_node_size_inferred=not given.node_size.holds(node_size),
        kinds=add_kinds(fitting),
        names_curves=history.format in (OWN, SITE) and all(job.workload in profiles for job in jobs if job.workload),
        notes=(*notes, note),
    )


def _in_partitions(jobs: list[TraceRecord], partitions: Sequence[str]) -> list[TraceRecord]:
    present = sorted({job.partition for job in jobs} - {""})
    for name in partitions:
        if name not in present:
            raise unknown_choice("partition", name, present) if present else MisoError("the history has no partitions.")
    return [job for job in jobs if job.partition in partitions] if partitions else jobs
