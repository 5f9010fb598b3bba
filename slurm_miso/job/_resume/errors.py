"""The reason why a program cannot be resumed exactly."""

from __future__ import annotations

import contextlib
import sys


class NotResumable(Exception):
    """The message names the obstacle and its fix. It follows "the job will not be resized: " in the log."""


def say(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):
        print(f"slurm-miso: {text}\n", end="", file=sys.stderr, flush=True)  # one write, as others share the log
