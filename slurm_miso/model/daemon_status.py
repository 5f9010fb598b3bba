"""The files that the daemon publishes for `status` and `explain`."""

from collections.abc import Mapping

from msgspec import Struct, field


class Problem(Struct, frozen=True):
    """Something that the daemon has found and an operator should fix."""

    text: str
    fix: str
    is_fatal: bool = False  # whether it keeps jobs from running until it is fixed


class LeaseStatus(Struct, frozen=True):
    lease_id: str
    state: str  # "waiting", "starting", "borrowed", "unusable" or "returning"
    node: str | None
    gpu: int | None
    start_s: float | None  # for a waiting lease, when Slurm expects to start it
    until_s: float | None
    reason: str
    for_job: str = ""  # the MIG job in whose place it waits


class DaemonStatus(Struct, frozen=True):
    """The spool's `board.json`. The daemon rewrites it every few seconds, so it is also the heartbeat."""

    written_s: float
    policy: str
    reasons: Mapping[str, str]  # by job id: why the job is waiting, or why it has its size
    notices: tuple[str, ...] = ()  # warnings for the operator
    reloads: int = 0  # the latest `Controls.reloads` that the daemon has acted on
    reload_error: str = ""  # why that reload failed
    problems: tuple[Problem, ...] = ()  # for `doctor`: the notices other than `reload_error`, each with its fix
    leases: tuple[LeaseStatus, ...] = ()
    start_estimates_s: Mapping[str, float] = field(default_factory=dict)  # by job id
    resting: tuple[str, ...] = ()  # by `gpu_key`, the GPUs that get no job for now because they have failed


class Event(Struct, frozen=True):
    at_s: float
    text: str


class EventLog(Struct, frozen=True):
    """One job's events, stored as `stories/JOB.json` in the spool."""

    since: int  # the job's `Ticket.since`
    events: tuple[Event, ...] = ()
    uid: int | None = None  # of the job's owner, who has a copy; earlier releases did not record it
