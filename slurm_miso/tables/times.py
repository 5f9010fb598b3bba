"""Parses timestamps into seconds since the Unix epoch."""

import re
from datetime import datetime

_EPOCH = datetime(1970, 1, 1)
# fromisoformat would read 2024-11-13-08-10-00 as 08:00 in the zone -10:00.
_TIME_LIKE_A_ZONE = re.compile(r"\d{4}-?\d\d-?\d\d\D\d\d-\d\d")


def epoch_s(typed: str) -> float:
    """Parses ISO 8601 or Unix seconds. A time with no zone is read as UTC, whatever the local time zone is."""
    if typed.isdigit() and 9 <= len(typed) <= 10:
        return float(typed)
    if _TIME_LIKE_A_ZONE.match(typed):
        raise ValueError(f"{typed[:40]!r} has dashes in its time")
    instant = datetime.fromisoformat(typed)
    return instant.timestamp() if instant.tzinfo else (instant - _EPOCH).total_seconds()
