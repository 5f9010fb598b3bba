"""Measurements from a user's earlier jobs. Speeds carry over to similar jobs, but memory use only to identical ones."""

from collections.abc import Mapping

from msgspec import Struct, field

from slurm_miso.model.messages import Count
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.snapshot import Rate


class MemoryUse(Struct, frozen=True):
    needs_mib: int | None = None  # the peak, with a margin
    failed_mib: int = 0  # the largest slice on which the job ran out of memory
    proved_mib: int = 0  # what was enough for all stages of a job that ran to a successful end


class Command(Struct, frozen=True):
    """Where the history keeps the memory use of one exact command."""

    uid: int
    similar_digest: str
    name: str
    exact_key: str


class Peak(Struct, frozen=True):
    """What the daemon reads of a wrapper's record of one stage's time on one slice."""

    peak_mib: Count | None
    peak_is_exact: bool


class SeenRun(Struct, frozen=True, array_like=True, cache_hash=True):
    """What routing keeps of a `WatchedRun`."""

    job_id: str
    began_s: float
    gpu: str  # the driver's name for the card
    profile: str  # empty for a real whole GPU
    numbers: tuple[float | str, ...]
    limit_s: float | None
    peak_mib: int
    use: float | None
    work_rate: float | None
    elapsed_s: float
    has_ended: bool

    @property
    def array(self) -> str:
        array, is_task, _ = self.job_id.partition("_")
        return array if is_task else ""


class Evidence(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """What the nodes have seen of one kind of job that asks for one whole GPU."""

    peak_mib: int = 0  # over all runs, however they ended
    watched: tuple[SeenRun, ...] = ()  # the latest on each size, oldest first
    needs_whole_gpu: str = ""  # which job used what that a slice lacks
    script: ScriptVerdict | None = None  # on the latest job that a node has tested
    outgrown_by: str = ""  # the first job that failed on a slice that we chose, or met its memory


class HistoryEntry(Struct, frozen=True):
    """The measurements of one user's jobs that have the same `Ticket.similar_digest`."""

    uid: int
    id: str
    name: str
    born_s: float  # creation time; distinguishes this entry from a forgotten one with the same id
    used_s: float
    rates: tuple[Rate, ...] = ()
    predicted: tuple[float, ...] = ()
    totals: tuple[int, ...] = ()  # the batch counts of the most recent jobs
    restart_s: float | None = None
    footprints: Mapping[str, MemoryUse] = field(default_factory=dict)  # by exact digest, oldest first
    evidence: Evidence = Evidence()


History = Mapping[str, HistoryEntry]
Forgotten = frozenset[tuple[str, float]]  # `id` and `born_s` of each entry that the user has asked to delete
