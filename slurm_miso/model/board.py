"""What the daemon publishes for `status` and `explain`."""

from collections.abc import Mapping

from msgspec import Struct


class Board(Struct, frozen=True):
    written_s: float
    policy: str
    reasons: Mapping[str, str]  # why each job waits, or has its size


class Event(Struct, frozen=True):
    at_s: float
    text: str


class Story(Struct, frozen=True):
    since: int
    events: tuple[Event, ...] = ()
