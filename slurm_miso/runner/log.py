"""The wrapper's own lines in the job's log."""

import sys
from contextlib import suppress


def say(text: str) -> None:
    with suppress(OSError):
        print(f"slurm-miso: {text}", file=sys.stderr, flush=True)
