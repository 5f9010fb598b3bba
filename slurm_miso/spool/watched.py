"""The watchers' files in the spool. Only the spool's owner can enter `watched/`, so each user gets a copy of their own.

watched/NODE/2030-01-31.jsonl   the runs that ended on that day (UTC), one on each line
watched/NODE/latest.json        a `NodeWatch`
users/UID/watched/NODE.json     that user's latest runs on the node
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from slurm_miso.errors import MisoError
from slurm_miso.model.watched import NodeWatch, WatchedRun
from slurm_miso.spool.files import VERSION, BadMessage, read_message, write_message
from slurm_miso.spool.layout import Spool

OWN_RUNS_KEPT = 500
_MAX_BYTES = 1 << 21


class _Line(msgspec.Struct):
    version: int
    message: msgspec.Raw


class WatchedRuns:
    def __init__(self, spool: Spool) -> None:
        self._spool, self._root = spool, spool.root / "watched"

    def may_read_all(self) -> bool:
        return self._spool.may_read_all()

    def read_all(self, since_s: float = 0.0) -> list[WatchedRun]:
        """Everyone's runs that ended at or after `since_s`, and those still running, in order of their start.

        Only root and the spool's owner may call this.
        """
        runs: dict[object, WatchedRun] = {}
        with self._spool.as_service():
            for folder in self._root.glob("*/"):
                latest = self.read_latest(folder.name)
                days = (path for path in folder.glob("*.jsonl") if path.stem >= _day(since_s))
                ended = (run for path in days for run in _read_day(path))
                if latest:
                    runs |= {run.key: run for run in latest.running}
                runs |= {run.key: run for run in ended}
        return _in_order(runs, since_s)

    def read_own(self, uid: int, since_s: float = 0.0) -> list[WatchedRun]:
        """A user's latest runs that have ended, up to `OWN_RUNS_KEPT` from each node."""
        with self._spool.as_user(uid):
            copies = (_read_copy(path) for path in self._own_folder(uid).glob("*.json"))
            return _in_order({run.key: run for copy in copies for run in copy}, since_s)

    def read_latest(self, node: str) -> NodeWatch | None:
        with self._spool.as_service():
            return read_message(self._root / node / "latest.json", NodeWatch, max_bytes=_MAX_BYTES)

    def write_latest(self, node: str, latest: NodeWatch) -> None:
        with self._spool.as_service():
            write_message(self._folder(node) / "latest.json", latest, mode=0o600)

    def append(self, run: WatchedRun) -> None:
        """The line starts with a line break, so that one which a crash cut short does not spoil the next."""
        line = b"\n" + msgspec.json.encode({"version": VERSION, "message": run})
        with self._spool.as_service(), (self._folder(run.node) / f"{_day(run.ended_s)}.jsonl").open("ab") as file:
            file.write(line)

    def copy_to_owner(self, run: WatchedRun) -> None:
        with self._spool.as_user(run.uid):
            folder, earlier = self._own_folder(run.uid), list[WatchedRun]()
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.is_symlink():
                raise BadMessage(f"{folder} is a link")
            with suppress(BadMessage):
                earlier = _read_copy(folder / f"{run.node}.json")
            kept = [*earlier, run][-OWN_RUNS_KEPT:]
            while len(msgspec.json.encode(kept)) > _MAX_BYTES // 2:  # a kind with many numbers makes a long record
                kept = kept[1:]
            write_message(folder / f"{run.node}.json", kept, mode=0o600)

    def drop_days(self, node: str, before_s: float) -> None:
        with self._spool.as_service():
            for path in (self._root / node).glob("*.jsonl"):
                if path.stem < _day(before_s):
                    path.unlink(missing_ok=True)

    def _folder(self, node: str) -> Path:
        self._root.mkdir(mode=0o700, exist_ok=True)
        (self._root / node).mkdir(mode=0o700, exist_ok=True)
        return self._root / node

    def _own_folder(self, uid: int) -> Path:
        return self._spool.root / "users" / str(uid) / "watched"


def _day(at_s: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(max(0.0, at_s)))


def _in_order(runs: dict[object, WatchedRun], since_s: float) -> list[WatchedRun]:
    return sorted((run for run in runs.values() if run.ended_s >= since_s), key=lambda run: run.began_s)


def _read_copy(path: Path) -> list[WatchedRun]:
    return read_message(path, list[WatchedRun], max_bytes=_MAX_BYTES) or []


def _read_day(path: Path) -> Iterator[WatchedRun]:
    """Skips a line that is cut short, as one is while it is being written."""
    for text in path.read_bytes().splitlines():
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            line = msgspec.json.decode(text, type=_Line)
            if line.version > VERSION:
                raise MisoError(f"{path} has format {line.version}, from a newer slurm-miso. Upgrade this one.")
            yield msgspec.json.decode(line.message, type=WatchedRun)
