"""The files beside this one are of each format, by name and version. They are never rewritten."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from slurm_miso.daemon import store
from slurm_miso.errors import MisoError
from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus, EventLog
from slurm_miso.model.history import Forgotten, HistoryEntry
from slurm_miso.model.messages import Instruction, NodeReport, Report
from slurm_miso.spool import files

HERE = Path(__file__).parent
MESSAGES = {
    "report": Report,
    "order": Instruction,
    "node": NodeReport,
    "board": DaemonStatus,
    "story": EventLog,
    "controls": Controls,
    "history": list[HistoryEntry],
    "forget": Forgotten,
}


def assert_holds_all_of(value, stored):
    """A later release may add fields."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds_all_of(value[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(value, stored, strict=True):
            assert_holds_all_of(*pair)
    else:
        assert value == stored


def as_json(value):
    return json.loads(msgspec.json.encode(value))


@pytest.mark.parametrize("version", range(1, files.VERSION + 1))
@pytest.mark.parametrize("name", MESSAGES)
def test_a_message_opens_whole_and_a_newer_one_is_refused(name, version, tmp_path):
    path = HERE / f"{name}-{version}.json"
    stored = json.loads(path.read_text())
    assert_holds_all_of(as_json(files.read_message(path, MESSAGES[name], max_bytes=9999)), stored["message"])
    (tmp_path / name).write_text(json.dumps(stored | {"version": files.VERSION + 1}))
    with pytest.raises(MisoError, match="from a newer slurm-miso"):
        files.read_message(tmp_path / name, MESSAGES[name], max_bytes=9999)


@pytest.mark.parametrize("version", range(1, store.VERSION + 1))
def test_a_ledger_opens_whole_and_stays_so_when_it_is_written(version, tmp_path):
    with closing(sqlite3.connect(tmp_path / "ledger")) as database:
        database.executescript((HERE / f"ledger-{version}.sql").read_text())
        stored = json.loads(database.execute("SELECT state FROM daemon").fetchone()[0])
        for table in ("jobs", "history")[:version]:
            stored[table] = {key: json.loads(record) for key, record in database.execute(f"SELECT * FROM {table}")}
    opened = store.LedgerStore(tmp_path / "ledger")
    ledger = opened.load()
    assert_holds_all_of(as_json(ledger), stored)
    opened.save(later := replace(ledger, last_move=8))
    assert store.LedgerStore(tmp_path / "ledger").load() == later
