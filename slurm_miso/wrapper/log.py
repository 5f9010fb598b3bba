"""The wrapper's own lines in the job's log."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    """The line goes out in one write, so that the program's output cannot land before its newline."""
    with suppress(OSError):
        print(f"slurm-miso: {text}\n", end="", file=sys.stderr, flush=True)
