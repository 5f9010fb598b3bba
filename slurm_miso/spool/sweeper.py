"""Removes the files of jobs that have left the queue."""

import os
import subprocess
from collections.abc import Container
from contextlib import suppress
from typing import Any

from slurm_miso.spool.files import BadMessage
from slurm_miso.spool.layout import Spool

_REMOVED_AT_ONCE = 10_000


class Sweeper:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._removal: subprocess.Popen[bytes] | None = None

    def sweep(self, kept: Container[str], *, event_logs_before_s: float) -> None:
        root = self._spool.root
        with self._spool.as_service():
            # Tickets are kept as long as event logs, because an owner can requeue a job that has ended.
            for path in (*(root / "stories").iterdir(), *(root / "tickets").glob("*")):
                if path.stem not in kept and path.stat().st_mtime < event_logs_before_s:
                    if path.parent.name == "stories":
                        self._remove_owners_copy(path.stem)
                    path.unlink(missing_ok=True)
            for instruction in (root / "orders").iterdir():
                if instruction.stem not in kept:
                    instruction.unlink(missing_ok=True)
            over = [it.name for it in (root / "jobs").iterdir() if it.name.partition(".")[2] not in kept]
            service: dict[str, Any] = {"user": os.geteuid(), "group": os.getegid(), "extra_groups": []}
        if over and (not self._removal or self._removal.poll() is not None):
            # A user can make a directory arbitrarily slow to remove, so the daemon never waits for `rm`.
            paths = (str(root / "jobs" / name) for name in over[:_REMOVED_AT_ONCE])
            command = ["rm", "-rf", "--one-file-system", "--", *paths]
            self._removal = subprocess.Popen(command, stderr=subprocess.DEVNULL, **({} if os.geteuid() else service))

    def _remove_owners_copy(self, job_id: str) -> None:
        with suppress(BadMessage, OSError):  # the owner has put something else in its place
            if (event_log := self._spool.read_event_log(job_id)) and event_log.uid is not None:
                self._spool.views.remove_event_log(event_log.uid, job_id)
