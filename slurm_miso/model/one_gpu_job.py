"""The jobs that have asked Slurm for one whole GPU, as routing sees them."""

from dataclasses import dataclass, field

from msgspec import Struct

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.job_kind import JobKind

OPT_OUT = "whole-gpu"  # in a job's Comment; the submit plugin puts it in AdminComment for SLURM_MISO_ROUTE=off
OLDEST_SLURM = (23, 2)  # earlier releases remember a GRES that a waiting job has given up, and still wait for it


class SiteTerms(Struct, frozen=True):
    """What the site has tied to a job's `gres/gpu`, which a job on a slice does not have."""

    unbilled_partition: str = ""  # one that has a weight for gres/gpu and none for gres/mig
    limit: str = ""  # such as "gres/gpu of QOS normal"
    sets_cpus: bool = False  # the job gets its CPUs from DefCpuPerGPU
    sets_ram: bool = False  # it gets its RAM from DefMemPerGPU


@dataclass(frozen=True, slots=True)
class OneGpuJob:
    job: SlurmJob  # as if it waited at the gate, with a ticket that Slurm has not seen
    kind: JobKind
    options: tuple[str, ...] = ()  # those that would not keep their meaning on a slice
    terms: SiteTerms = field(default_factory=SiteTerms)


@dataclass(frozen=True, slots=True)
class OneGpuQueue:
    waiting: tuple[OneGpuJob, ...] = ()  # the head of Slurm's queue, in its order
    opted_out: frozenset[str] = frozenset()  # the jobs that have been given a slice, and now ask for a whole GPU
