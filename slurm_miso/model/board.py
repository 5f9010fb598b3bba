"""What the daemon publishes for `status` and `explain`."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Board:
    written_s: float
    policy: str
    reasons: Mapping[str, str]  # why each job waits, or has its size


@dataclass(frozen=True, slots=True)
class Event:
    at_s: float
    text: str


@dataclass(frozen=True, slots=True)
class Story:
    since: int
    events: tuple[Event, ...] = ()
