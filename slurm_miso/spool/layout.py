"""Which message lies where, and who may touch it."""

import os
import shutil
from collections.abc import Container
from contextlib import AbstractContextManager
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.model.board import Board, Story
from slurm_miso.model.messages import NodeReport, Order, Report
from slurm_miso.spool.files import acting_as, read_message, write_message

REPORT_NAME = "report.json"
_MAX_MESSAGE_BYTES = 4096
_MAX_NODE_BYTES = 1 << 20
_MAX_BOARD_BYTES = 1 << 26
# Only the service's group may add to jobs/, so no user can take the name of another's directory.
_FOLDER_MODES = {"nodes": 0o755, "orders": 0o755, "stories": 0o755, "jobs": 0o2771}


class Spool:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self) -> None:
        """Make the folders inside a root directory that the service account already owns."""
        with self.as_service():
            for name, mode in _FOLDER_MODES.items():
                (self.root / name).mkdir(exist_ok=True)
                (self.root / name).chmod(mode)

    def as_service(self) -> AbstractContextManager[None]:
        status = self._status()
        return acting_as(status.st_uid, status.st_gid)

    def _status(self) -> os.stat_result:
        try:
            return self.root.stat()
        except OSError as error:
            raise MisoError(f"cannot reach the spool {self.root}: {error.strerror}.") from error

    def job_dir(self, uid: int, job_id: str) -> Path:
        return self.root / "jobs" / f"{uid}.{job_id}"

    def create_job_dir(self, uid: int, job_id: str) -> None:
        """Made as the user, with the service's group, since a squashed root cannot give a directory away."""
        umask = os.umask(0o007)
        try:
            with acting_as(uid, self._status().st_gid):
                self.job_dir(uid, job_id).mkdir(exist_ok=True)
        finally:
            os.umask(umask)

    def read_report(self, uid: int, job_id: str) -> Report | None:
        with self.as_service():
            path = self.job_dir(uid, job_id) / REPORT_NAME
            return read_message(path, Report, max_bytes=_MAX_MESSAGE_BYTES, owner=uid)

    def read_order(self, job_id: str) -> Order | None:
        return read_message(self._order_path(job_id), Order, max_bytes=_MAX_MESSAGE_BYTES)

    def write_order(self, job_id: str, order: Order) -> None:
        with self.as_service():
            write_message(self._order_path(job_id), order)

    def _order_path(self, job_id: str) -> Path:
        return self.root / "orders" / f"{job_id}.json"

    def read_node(self, node: str) -> NodeReport | None:
        return read_message(self._node_path(node), NodeReport, max_bytes=_MAX_NODE_BYTES)

    def write_node(self, report: NodeReport) -> None:
        with self.as_service():
            write_message(self._node_path(report.node), report)

    def _node_path(self, node: str) -> Path:
        return self.root / "nodes" / f"{node}.json"

    def read_board(self) -> Board | None:
        return read_message(self.root / "board.json", Board, max_bytes=_MAX_BOARD_BYTES)

    def write_board(self, board: Board) -> None:
        with self.as_service():
            write_message(self.root / "board.json", board)

    def read_story(self, job_id: str) -> Story | None:
        return read_message(self._story_path(job_id), Story, max_bytes=_MAX_NODE_BYTES)

    def write_story(self, job_id: str, story: Story) -> None:
        with self.as_service():
            write_message(self._story_path(job_id), story)

    def _story_path(self, job_id: str) -> Path:
        return self.root / "stories" / f"{job_id}.json"

    def sweep(self, kept: Container[str], *, stories_before_s: float) -> None:
        """Remove the files of jobs that have left the queue."""
        with self.as_service():
            for story in (self.root / "stories").iterdir():
                if story.stem not in kept and story.stat().st_mtime < stories_before_s:
                    story.unlink(missing_ok=True)
            for order in (self.root / "orders").iterdir():
                if order.stem not in kept:
                    order.unlink(missing_ok=True)
            for directory in (self.root / "jobs").iterdir():
                if directory.name.partition(".")[2] not in kept:
                    shutil.rmtree(directory, ignore_errors=True)  # its owner may have made it impossible
