"""The path of each file in the spool, and the identity with which it is read and written."""

import os
import stat
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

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

REPORT_NAME = "report.json"
STINTS_NAME = "stints.json"
_SINCE_NAME = "since.json"
_MAX_MESSAGE_BYTES = 4096
_MAX_FORGET_BYTES = 1 << 18
_MAX_NODE_BYTES = 1 << 20
_MAX_STATUS_BYTES = 1 << 26
# Only the service's group may add to jobs/, so no user can take the name of another's directory.
FOLDER_MODES = {"nodes": 0o755, "orders": 0o755, "stories": 0o755, "tickets": 0o755, "jobs": 0o2771, "users": 0o2771}
USERS_FOLDERS = ("jobs", "users")  # what is in them belongs to users


class Spool:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self) -> None:
        """Make the folders inside a root directory that the service account already owns."""
        with self.as_service():
            for name, mode in FOLDER_MODES.items():
                folder = self.root / name
                folder.mkdir(exist_ok=True)
                if stat.S_IMODE(folder.stat().st_mode) != mode:  # the daemon's unit forbids it to set the setgid bit
                    folder.chmod(mode)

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
            return read_message(self._ticket_path(name), TicketCopy, max_bytes=_MAX_MESSAGE_BYTES)
        except Malformed:
            return None

    def write_ticket_copy(self, name: str, copy: TicketCopy) -> None:
        with self.as_service():
            write_message(self._ticket_path(name), copy)

    def _ticket_path(self, name: str) -> Path:
        return self.root / "tickets" / f"{name}.json"

    def restore_tickets(self, jobs: Sequence[SlurmJob]) -> Sequence[SlurmJob]:
        return with_copied_tickets(jobs, self.read_ticket_copy)

    def read_report(self, uid: int, job_id: str) -> Report | None:
        with self.as_service():
            path = f"{self._job_dir(uid, job_id)}/{REPORT_NAME}"
            return read_message(path, Report, max_bytes=_MAX_MESSAGE_BYTES, owner=uid)

    def read_peaks(self, uid: int, job_id: str) -> tuple[Peak, ...] | None:
        with self.as_service():
            path = self.job_dir(uid, job_id) / STINTS_NAME
            return read_message(path, tuple[Peak, ...], max_bytes=_MAX_NODE_BYTES, owner=uid)

    def read_instruction(self, job_id: str) -> Instruction | None:
        return read_message(self._instruction_path(job_id), Instruction, max_bytes=_MAX_MESSAGE_BYTES)

    def write_instruction(self, job_id: str, instruction: Instruction) -> None:
        with self.as_service():
            write_message(self._instruction_path(job_id), instruction)

    def _instruction_path(self, job_id: str) -> Path:
        return self.root / "orders" / f"{job_id}.json"

    def read_node(self, node: str) -> NodeReport | None:
        return read_message(self._node_path(node), NodeReport, max_bytes=_MAX_NODE_BYTES)

    def read_gpus(self, managed: Collection[GpuId]) -> dict[GpuId, GpuReport]:
        """The reports of the managed GPUs. A GPU that its node has not reported is left out."""
        nodes = filter(None, map(self.read_node, {node for node, _ in managed}))
        reported = {(node.node, gpu.index): gpu for node in nodes for gpu in node.gpus}
        return {gpu_id: reported[gpu_id] for gpu_id in managed if gpu_id in reported}

    def read_models(self, managed: Collection[GpuId]) -> dict[GpuId, GpuModel]:
        return {gpu_id: gpu.model for gpu_id, gpu in self.read_gpus(managed).items() if gpu.model}

    def write_node(self, report: NodeReport) -> None:
        with self.as_service():
            write_message(self._node_path(report.node), report)

    def _node_path(self, node: str) -> Path:
        return self.root / "nodes" / f"{node}.json"

    def read_daemon_status(self) -> DaemonStatus | None:
        return read_message(self.root / "board.json", DaemonStatus, max_bytes=_MAX_STATUS_BYTES)

    def write_daemon_status(self, daemon_status: DaemonStatus) -> None:
        with self.as_service():
            write_message(self.root / "board.json", daemon_status)

    def read_event_log(self, job_id: str) -> EventLog | None:
        return read_message(self._event_log_path(job_id), EventLog, max_bytes=_MAX_NODE_BYTES)

    def write_event_log(self, job_id: str, event_log: EventLog) -> None:
        with self.as_service():
            write_message(self._event_log_path(job_id), event_log)

    def _event_log_path(self, job_id: str) -> Path:
        return self.root / "stories" / f"{job_id}.json"

    def read_controls(self) -> Controls:
        return read_message(self.root / "controls.json", Controls, max_bytes=_MAX_NODE_BYTES) or Controls()

    def edit_controls(self, edit: Callable[[Controls], Controls]) -> Controls:
        if os.geteuid() not in (0, self._status().st_uid):
            raise MisoError("this command is for an operator. Run it as root, or as the account that owns the spool.")
        with self.as_service(), locked(self.root / "controls.lock", wait_s=10):
            edited = edit(self.read_controls())
            write_message(self.root / "controls.json", edited)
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
