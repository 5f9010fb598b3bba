"""What the daemon remembers. Slurm and the spool hold all that safety rests on, so losing this loses no work."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec import field as struct_field

from slurm_miso.model.geometry import Place
from slurm_miso.model.history import History
from slurm_miso.model.messages import Order
from slurm_miso.model.plan import Memory
from slurm_miso.model.snapshot import Rate


class MpsSample(Struct, frozen=True):
    """A rate under MPS."""

    run: int
    cap: int
    mix: tuple[str, ...]  # the jobs that shared the slice
    batches_per_s: float


class Knowledge(Struct, frozen=True):
    """What one stage of a job has shown about itself."""

    stage: str = ""
    batches: int = 0
    total: int | None = None
    rates: tuple[Rate, ...] = ()
    needs_mib: int | None = None  # its peak, with a margin
    failed_mib: int = 0  # the largest slice on which it ran out of memory
    save_s: float | None = None
    startup_s: float | None = None
    follows: bool = False  # another stage came before it
    samples: tuple[MpsSample, ...] = ()
    predicted: tuple[float, ...] = ()
    profiled: bool = False
    largest_mib: int = 0  # the memory of the largest slice that it has run on
    fallback_mib: int = 0  # the least memory that it gets, since it ran out on a smaller slice of our choosing


class JobRecord(Struct, frozen=True):
    since: int  # with the id, this tells the job from an older one that had the same id
    knowledge: Knowledge = Knowledge()
    could_save: bool = False
    run: int | None = None  # the latest run that was seen running
    elapsed_s: int = 0  # of that run, up to when it was asked to save
    earlier_s: int = 0  # of the runs before
    why: str = ""  # why it has its size
    order: Order | None = None  # the latest for its wrapper
    admitted_s: float | None = None  # while an admission has not started
    # nodes where it did not start, and until when
    avoided_nodes: Mapping[str, float] = struct_field(default_factory=dict, name="avoid")
    limited_by: str = ""  # the limit that Slurm last named, which any edit of the job hides for a moment
    failed_saves: int = struct_field(default=0, name="refusals")
    # it did not answer, so it is not asked again before this
    backoff_until_s: float = struct_field(default=0.0, name="rest_until_s")
    interrupted_run: int | None = None  # the latest run that a signal from outside ended
    failed_run: int | None = None  # the latest run whose slice could not be made
    served_s: float = 0.0
    failed_under_mps: bool = struct_field(default=False, name="died_sharing")
    # its key in the history, once it has added to that
    history_key: str = struct_field(default="", name="likeness")
    saves_ordered: int = 0  # in this run, as are the next two
    refunded_s: float = 0.0  # the time lost to saves and restarts in place that has been added to its limit
    # how many of its wrapper's notices are in its story
    notices_logged: int = struct_field(default=0, name="notices_told")


@dataclass(frozen=True, slots=True)
class Leg:
    job_id: str
    run: int
    source: Place | None
    target: Place | None
    reason: str


@dataclass(frozen=True, slots=True)
class Move:
    """Changes that stand or fall together. Its GPUs take part in no other plan until it is over."""

    id: int
    began_s: float
    legs: tuple[Leg, ...]
    going_s: float | None = None  # when every job had saved and was told to go


@dataclass(frozen=True, slots=True)
class Ledger:
    jobs: Mapping[str, JobRecord] = field(default_factory=dict)
    moves: tuple[Move, ...] = ()
    last_move: int = 0
    resting: Mapping[str, float] = field(default_factory=dict)  # "node/gpu" that failed to cut a slice, and until when
    memory: Memory = field(default_factory=dict)
    history: History = field(default_factory=dict)
    lengths_s: tuple[float, ...] = ()
    policy: str = ""  # the one that wrote `memory`
