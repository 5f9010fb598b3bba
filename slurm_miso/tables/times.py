"""Parses timestamps into seconds since the Unix epoch."""

from datetime import datetime

_EPOCH = datetime(1970, 1, 1)


def epoch_s(typed: str) -> float:
    """Parses ISO 8601 or Unix seconds. A time with no zone is read as UTC, whatever the local time zone is."""
    if typed.isdigit() and 9 <= len(typed) <= 10:
        return float(typed)
    instant = datetime.fromisoformat(typed)
    return instant.timestamp() if instant.tzinfo else (instant - _EPOCH).total_seconds()
