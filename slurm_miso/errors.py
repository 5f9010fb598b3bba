"""Errors that are shown to people as a message, without a traceback."""

from collections.abc import Iterable
from pathlib import Path


class MisoError(Exception):
    """A problem that a user or an operator can fix. The text names the thing, the problem and the next step."""

    exit_status = 1


class LockBusy(MisoError):
    """Another process holds the lock."""


class EditRefused(MisoError):
    """Slurm has answered, and will not make this change to a job that is still in the queue."""


def no_file_locks(path: Path, error: OSError) -> MisoError:
    return MisoError(
        f"the file system of {path.parent} gives no file locks ({error.strerror}). "
        "Mount it with flock support, or use another directory."
    )


def unknown_choice(kind: str, typed: str, choices: Iterable[str]) -> MisoError:
    import difflib  # only on this path: the hooks import this module

    valid = list(choices)
    nearest = difflib.get_close_matches(typed.lower(), valid, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return MisoError(f"unknown {kind} {typed!r}.{hint} The choices are: {', '.join(valid)}.")
