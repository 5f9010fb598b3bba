"""What the daemon publishes for `status` and `explain`."""

from collections.abc import Mapping

from msgspec import Struct


class DaemonStatus(Struct, frozen=True):
    written_s: float
    policy: str
    reasons: Mapping[str, str]  # why each job waits, or has its size
    notices: tuple[str, ...] = ()  # for the operator
    reloads: int = 0  # the latest `Controls.reloads` that the daemon has acted on


class Event(Struct, frozen=True):
    at_s: float
    text: str


class EventLog(Struct, frozen=True):
    since: int
    events: tuple[Event, ...] = ()
