"""The files from which users learn what the private ones say. Only the daemon writes them.

public.json                a `PublicView`
public/NODE.json           what all may know of a node's report
users/UID/jobs.json        a `JobView` of each of that user's jobs
users/UID/story-JOB.json   the event log of one of them

A node makes a user's directory as that user's first job starts. The daemon cannot, since it cannot give a file away.
"""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus, EventLog
from slurm_miso.model.messages import NodeReport
from slurm_miso.model.views import JobView, PublicView
from slurm_miso.spool.files import BadMessage, read_message, write_message

_MAX_BYTES = 1 << 26


class Views:
    """The readers answer for the user who runs this process. The writers must act as the spool's owner."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def exist(self) -> bool:
        return (self._root / "public.json").exists()

    def has_directory(self, uid: int) -> bool:
        return self._jobs_path(uid).parent.is_dir()

    def read_jobs(self) -> Mapping[str, JobView]:
        return self._with_own_jobs(self._read_public())

    def read_daemon_status(self) -> DaemonStatus | None:
        if not (public := self._read_public()):
            return None
        jobs = self._with_own_jobs(public)
        served = {it.lease_id: job_id for job_id, it in jobs.items()}
        return replace(
            public.status,
            reasons={job_id: it.reason for job_id, it in jobs.items()},
            start_estimates_s={job_id: it.start_estimate_s for job_id, it in jobs.items() if it.start_estimate_s},
            leases=tuple(replace(it, for_job=served.get(it.lease_id, "")) for it in public.status.leases),
        )

    def read_controls(self) -> Controls:
        public = self._read_public()
        return public.controls if public else Controls()

    def read_node(self, node: str) -> NodeReport | None:
        return read_message(self._root / "public" / f"{node}.json", NodeReport, max_bytes=_MAX_BYTES)

    def read_event_log(self, job_id: str) -> EventLog | None:
        with suppress(BadMessage):  # as when root is squashed, or the user has changed the file
            return read_message(self._event_log_path(os.getuid(), job_id), EventLog, max_bytes=_MAX_BYTES)
        return None

    def write_public(self, view: PublicView) -> None:
        write_message(self._root / "public.json", view)

    def write_node(self, report: NodeReport) -> None:
        write_message(self._root / "public" / f"{report.node}.json", report)

    def remove_nodes_but(self, kept: set[str]) -> None:
        for path in (self._root / "public").glob("*.json"):
            if path.stem not in kept:
                path.unlink(missing_ok=True)

    def write_jobs(self, uid: int, jobs: Mapping[str, JobView]) -> None:
        write_message(self._jobs_path(uid), jobs)

    def write_event_log(self, uid: int, job_id: str, event_log: EventLog) -> None:
        write_message(self._event_log_path(uid, job_id), event_log)

    def remove_event_log(self, uid: int, job_id: str) -> None:
        self._event_log_path(uid, job_id).unlink(missing_ok=True)

    def _read_public(self) -> PublicView | None:
        return read_message(self._root / "public.json", PublicView, max_bytes=_MAX_BYTES)

    def _with_own_jobs(self, public: PublicView | None) -> dict[str, JobView]:
        jobs = dict(public.jobs) if public else {}
        with suppress(BadMessage):
            jobs |= read_message(self._jobs_path(os.getuid()), dict[str, JobView], max_bytes=_MAX_BYTES) or {}
        return jobs

    def _jobs_path(self, uid: int) -> Path:
        return self._root / "users" / str(uid) / "jobs.json"

    def _event_log_path(self, uid: int, job_id: str) -> Path:
        return self._root / "users" / str(uid) / f"story-{job_id}.json"
