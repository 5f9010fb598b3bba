"""The path of each file in the spool, and the identity with which it is read and written.

Slurm can reuse a job id, so reports and instructions carry the job's first submit time. `orders/` has the
instructions for wrappers that an earlier release started.
"""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus, EventLog
from slurm_miso.model.geometry import GpuId, GpuModel
from slurm_miso.model.history import Forgotten, HistoryEntry, Peak
from slurm_miso.model.messages import GpuReport, Instruction, NodeReport, Report
from slurm_miso.model.ticket_copy import TicketCopy
from slurm_miso.spool.files import Malformed, acting_as, look_again_in, read_message, write_message
from slurm_miso.spool.lock import locked
from slurm_miso.spool.tickets import with_copied_tickets
from slurm_miso.spool.views import Views

REPORT_NAME = "report.json"
STINTS_NAME = "stints.json"
INSTRUCTION_NAME = "instruction.json"
_SINCE_NAME = "since.json"
_MAX_MESSAGE_BYTES = 4096
_MAX_FORGET_BYTES = 1 << 18
_MAX_NODE_BYTES = 1 << 20
_MAX_STATUS_BYTES = 1 << 26
# Only the service's group may add to jobs/, so no user can take the name of another's directory.
FOLDER_MODES = {"nodes": 0o755, "orders": 0o755, "public": 0o755, "stories": 0o700, "tickets": 0o700}
FOLDER_MODES |= {"jobs": 0o2771, "users": 0o2771}
USERS_FOLDERS = ("jobs", "users")  # what is in them belongs to users
T = TypeVar("T")


class Spool:
    def __init__(self, root: Path) -> None:
        self.root, self.views = root, Views(root)

    def create(self) -> None:
        """Make the folders inside a root directory that the service account already owns."""
        with self.as_service():
            for name, mode in FOLDER_MODES.items():
                folder = self.root / name
                folder.mkdir(exist_ok=True)
                if stat.S_IMODE(folder.stat().st_mode) != mode:  # the daemon's unit forbids it to set the setgid bit
                    folder.chmod(mode)
            for path in (self.root / "board.json", self.root / "controls.json", *self.root.glob("nodes/*.json")):
                with suppress(FileNotFoundError):  # earlier releases let everyone read these
                    path.chmod(0o600)

    def may_read_all(self) -> bool:
        """Anyone else is given what the daemon has published for them."""
        return os.geteuid() in (0, self.owner())

    def _read_private(self, path: Path, kind: type[T], max_bytes: int) -> T | None:
        with self.as_service():
            return read_message(path, kind, max_bytes=max_bytes)

    def _write_private(self, path: Path, message: object) -> None:
        with self.as_service():
            write_message(path, message, mode=0o600)

    def as_service(self) -> AbstractContextManager[None]:
        status = self._status()
        return acting_as(status.st_uid, status.st_gid)

    def owner(self) -> int:
        return self._status().st_uid

    def _status(self) -> os.stat_result:
        try:
            return self.root.stat()
        except OSError as error:
            raise MisoError(f"cannot reach the spool {self.root}: {error.strerror}.") from error

    def job_dir(self, uid: int, job_id: str) -> Path:
        return Path(self._job_dir(uid, job_id))

    def _job_dir(self, uid: int, job_id: str) -> str:
        """A string, because a tick needs thousands, and building a Path costs as much as reading the report."""
        return f"{self.root}/jobs/{uid}.{job_id}"

    def create_job_dir(self, uid: int, job_id: str, since: int = 0, run: int = 0) -> None:
        """Slurm reuses job ids, so a directory that an older job has left is renamed, for the sweeper to remove."""
        directory = self.job_dir(uid, job_id)
        with self.as_user(uid):
            if since and directory.exists() and not _belongs_to(directory, since, run):
                directory.rename(directory.with_name(f"{directory.name}.before-{since}"))
            directory.mkdir(exist_ok=True)
            if since:
                write_message(directory / _SINCE_NAME, since, mode=0o600)
            with suppress(OSError):  # for the history, which the job can do without
                self._user_dir(uid).mkdir(exist_ok=True)

    @contextmanager
    def as_user(self, uid: int) -> Iterator[None]:
        """Acts as the user, with the service's group.

        A squashed root cannot chown, so files are created as their owner.
        """
        umask = os.umask(0o007)
        try:
            with acting_as(uid, self._status().st_gid):
                yield
        finally:
            os.umask(umask)

    def look_for_new_job_dirs(self) -> None:
        """Call before reading reports: the daemon may have looked for a job's directory before the prolog made it."""
        with self.as_service():
            look_again_in(self.root / "jobs")

    def read_ticket_copy(self, name: str) -> TicketCopy | None:
        try:
            return self._read_private(self._ticket_path(name), TicketCopy, _MAX_MESSAGE_BYTES)
        except Malformed:
            return None

    def write_ticket_copy(self, name: str, copy: TicketCopy) -> None:
        self._write_private(self._ticket_path(name), copy)

    def _ticket_path(self, name: str) -> Path:
        return self.root / "tickets" / f"{name}.json"

    def restore_tickets(self, jobs: Sequence[SlurmJob]) -> Sequence[SlurmJob]:
        if self.may_read_all():
            return with_copied_tickets(jobs, self.read_ticket_copy)
        shown = {job_id: view.ticket for job_id, view in self.views.read_jobs().items() if view.ticket}
        # A ticket that is only hidden from this user has not been lost.
        return [
            job
            if job.ticket_in_comment
            else replace(job, ticket=shown.get(job.id) or replace(job.ticket, rebuilt=False))
            for job in jobs
        ]

    def read_report(self, uid: int, job_id: str) -> Report | None:
        with self.as_service():
            path = f"{self._job_dir(uid, job_id)}/{REPORT_NAME}"
            return read_message(path, Report, max_bytes=_MAX_MESSAGE_BYTES, owner=uid)

    def read_peaks(self, uid: int, job_id: str) -> tuple[Peak, ...] | None:
        with self.as_service():
            path = self.job_dir(uid, job_id) / STINTS_NAME
            return read_message(path, tuple[Peak, ...], max_bytes=_MAX_NODE_BYTES, owner=uid)

    def read_instruction(self, uid: int, job_id: str) -> Instruction | None:
        with self.as_service():
            path = f"{self._job_dir(uid, job_id)}/{INSTRUCTION_NAME}"
            return read_message(path, Instruction, max_bytes=_MAX_MESSAGE_BYTES, owner=os.geteuid())

    def write_instruction(self, uid: int, job_id: str, instruction: Instruction, *, in_public: bool = False) -> None:
        """`in_public` is for a wrapper that an earlier release started, which looks in orders/."""
        with self.as_service():
            if in_public:
                write_message(self.root / "orders" / f"{job_id}.json", instruction)
            write_message(self.job_dir(uid, job_id) / INSTRUCTION_NAME, instruction)

    def read_node(self, node: str) -> NodeReport | None:
        if not self.may_read_all():
            return self.views.read_node(node)
        return self._read_private(self._node_path(node), NodeReport, _MAX_NODE_BYTES)

    def read_gpus(self, managed: Collection[GpuId]) -> dict[GpuId, GpuReport]:
        """The reports of the managed GPUs. A GPU that its node has not reported is left out."""
        nodes = filter(None, map(self.read_node, {node for node, _ in managed}))
        reported = {(node.node, gpu.index): gpu for node in nodes for gpu in node.gpus}
        return {gpu_id: reported[gpu_id] for gpu_id in managed if gpu_id in reported}

    def read_models(self, managed: Collection[GpuId]) -> dict[GpuId, GpuModel]:
        return {gpu_id: gpu.model for gpu_id, gpu in self.read_gpus(managed).items() if gpu.model}

    def write_node(self, report: NodeReport) -> None:
        self._write_private(self._node_path(report.node), report)

    def _node_path(self, node: str) -> Path:
        return self.root / "nodes" / f"{node}.json"

    def read_daemon_status(self) -> DaemonStatus | None:
        if not self.may_read_all():
            return self.views.read_daemon_status()
        return self._read_private(self.root / "board.json", DaemonStatus, _MAX_STATUS_BYTES)

    def write_daemon_status(self, daemon_status: DaemonStatus) -> None:
        self._write_private(self.root / "board.json", daemon_status)

    def read_event_log(self, job_id: str) -> EventLog | None:
        if not self.may_read_all():
            return self.views.read_event_log(job_id)
        return self._read_private(self._event_log_path(job_id), EventLog, _MAX_NODE_BYTES)

    def write_event_log(self, job_id: str, event_log: EventLog) -> None:
        self._write_private(self._event_log_path(job_id), event_log)
        if event_log.uid is not None:
            with self.as_service(), suppress(OSError):  # the owner has no directory yet, or has closed it
                self.views.write_event_log(event_log.uid, job_id, event_log)

    def event_log_names(self) -> list[str]:
        with self.as_service():
            return [path.stem for path in self.root.glob("stories/*.json")]

    def _event_log_path(self, job_id: str) -> Path:
        return self.root / "stories" / f"{job_id}.json"

    def read_controls(self) -> Controls:
        if not self.may_read_all():
            return self.views.read_controls()
        return self._read_private(self.root / "controls.json", Controls, _MAX_NODE_BYTES) or Controls()

    def require_operator(self) -> None:
        if not self.may_read_all():
            raise MisoError("this command is for an operator. Run it as root, or as the account that owns the spool.")

    def edit_controls(self, edit: Callable[[Controls], Controls]) -> Controls:
        self.require_operator()
        with self.as_service(), locked(self.root / "controls.lock", wait_s=10):
            edited = edit(self.read_controls())
            self._write_private(self.root / "controls.json", edited)
        return edited

    def _user_dir(self, uid: int) -> Path:
        return self.root / "users" / str(uid)

    def read_history(self, uid: int) -> list[HistoryEntry]:
        with self.as_user(uid):
            return (
                read_message(self._user_dir(uid) / "history.json", list[HistoryEntry], max_bytes=_MAX_STATUS_BYTES)
                or []
            )

    def write_history(self, uid: int, entries: list[HistoryEntry]) -> None:
        """The daemon cannot give a file away. The directory keeps it private: only the user and the service enter."""
        with self.as_service():
            write_message(self._user_dir(uid) / "history.json", entries)

    def read_forgotten(self, uid: int) -> Forgotten:
        with self.as_service():
            path = self._user_dir(uid) / "forget.json"
            return read_message(path, Forgotten, max_bytes=_MAX_FORGET_BYTES, owner=uid) or frozenset()

    def write_forgotten(self, uid: int, forgotten: Forgotten) -> None:
        with self.as_user(uid):
            write_message(self._user_dir(uid) / "forget.json", forgotten, mode=0o640)


def _belongs_to(job_dir: Path, since: int, run: int) -> bool:
    stamp = read_message(job_dir / _SINCE_NAME, int, max_bytes=_MAX_MESSAGE_BYTES)
    return run > 0 if stamp is None else stamp == since  # the first release did not stamp its directories
