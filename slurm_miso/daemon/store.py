"""The ledger in SQLite: a row of JSON for each job and each entry of the history, and one for the rest."""

import logging
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import msgspec

from slurm_miso.errors import MisoError
from slurm_miso.model.history import HistoryEntry
from slurm_miso.model.ledger import JobRecord, Ledger

VERSION = 2  # format 1 has no history
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS jobs (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS history (id TEXT PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS daemon (id INTEGER PRIMARY KEY CHECK (id = 1), state TEXT NOT NULL);
    PRAGMA user_version = {VERSION};
"""
T = TypeVar("T")
log = logging.getLogger(__name__)


class LedgerStore:
    """Each call reopens the file, so that it may be deleted or replaced between ticks."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stored = Ledger()

    def load(self) -> Ledger:
        """A ledger that cannot be read counts as empty, and the next `save` renames the damaged file."""
        try:
            self._stored = self._read() if self._path.exists() else Ledger()
        except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
            if _is_transient(error):
                raise MisoError(f"cannot read the ledger {self._path}: {error}.") from error
            log.error("the ledger %s is damaged (%s); starting with an empty one", self._path, error)
            self._stored = Ledger()
        return self._stored

    def _read(self) -> Ledger:
        with closing(sqlite3.connect(self._path)) as database:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise MisoError(f"the ledger {self._path} has format {version}, from a newer slurm-miso. Upgrade.")
            jobs = _rows(database, "jobs", JobRecord)
            history = _rows(database, "history", HistoryEntry) if version > 1 else {}
            (state,) = database.execute("SELECT state FROM daemon").fetchone() or ("{}",)
            return replace(msgspec.json.decode(state, type=Ledger), jobs=jobs, history=history)

    def save(self, ledger: Ledger) -> None:
        try:
            try:
                self._write(ledger)
            except sqlite3.DatabaseError as error:
                if _is_transient(error):
                    raise
                self._path.replace(self._path.with_suffix(".damaged"))
                self._write(ledger)
        except (sqlite3.Error, OSError) as error:
            raise MisoError(f"cannot write the ledger {self._path}: {error}.") from error
        self._stored = ledger

    def _write(self, ledger: Ledger) -> None:
        if self._path.exists() and ledger == self._stored:
            return
        before = self._stored
        self._path.touch(0o600)
        with closing(sqlite3.connect(self._path)) as database, database:
            if database.execute("PRAGMA user_version").fetchone() != (VERSION,):
                database.executescript(_SCHEMA)
                before = Ledger()
            _write_rows(database, "jobs", before.jobs, ledger.jobs)
            _write_rows(database, "history", before.history, ledger.history)
            database.execute("REPLACE INTO daemon VALUES (1, ?)", (_json(replace(ledger, jobs={}, history={})),))


def _is_transient(error: Exception) -> bool:
    """Whether the cause is a full disk or a lock, and not a damaged file."""
    return isinstance(error, sqlite3.OperationalError) and "no such" not in str(error)


def _rows(database: sqlite3.Connection, table: str, kind: type[T]) -> dict[str, T]:
    return {key: msgspec.json.decode(record, type=kind) for key, record in database.execute(f"SELECT * FROM {table}")}


def _write_rows(database: sqlite3.Connection, table: str, before: Mapping[str, T], after: Mapping[str, T]) -> None:
    if not before:
        database.execute(f"DELETE FROM {table}")
    changed = ((key, _json(it)) for key, it in after.items() if it != before.get(key))
    database.executemany(f"REPLACE INTO {table} VALUES (?, ?)", changed)
    database.executemany(f"DELETE FROM {table} WHERE id = ?", zip(before.keys() - after.keys()))


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
