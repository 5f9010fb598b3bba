"""Each folder beside this file holds what that commit left on a running site. They are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from slurm_miso.install.gpus.inventory import Inventory
from slurm_miso.install.manifest import read_manifest
from slurm_miso.model.messages import HookState, NodeReport
from slurm_miso.model.ticket import read_ticket, write_ticket
from slurm_miso.node.config_fallback import load_config_or_cached
from slurm_miso.node.records import RecordFile
from slurm_miso.spool.files import read_message
from slurm_miso.wrapper.journal import Journal
from tests.formats.test_formats import as_json, assert_holds_all_of

HERE = Path(__file__).parent
REMOVED_FIELDS = {"reads_ticket_copies"}
READERS = {
    "installed.json": lambda directory: read_manifest(directory / "slurm-miso.toml"),
    "slices.json": lambda directory: RecordFile(directory).read(),
    "config.json": lambda directory: load_config_or_cached(directory / "missing.toml", directory),
    "stints.json": lambda directory: Journal(directory, "1", 1, 0, "1-0").stints(),
    "n1.json": lambda directory: read_message(directory / "n1.json", NodeReport, max_bytes=9999),
    "n1.gpus": lambda directory: read_message(directory / "n1.gpus", Inventory, max_bytes=9999),
}
STORED = sorted(path for path in HERE.glob("*/*") if path.name in READERS)


@pytest.mark.parametrize("path", STORED, ids=lambda path: str(path.relative_to(HERE)))
def test_a_stored_file_opens_whole(path, tmp_path):
    shutil.copyfile(path, tmp_path / path.name)  # some are read only if they are our own
    stored = json.loads(path.read_text())
    stored = stored.get("message", stored)
    if isinstance(stored, dict):
        stored = {name: value for name, value in stored.items() if name not in REMOVED_FIELDS}
    assert_holds_all_of(as_json(READERS[path.name](tmp_path)), stored)


@pytest.mark.parametrize("name", ["slices.json", "n1.json"])
def test_a_node_whose_hooks_were_in_slurm_conf_has_none(name, tmp_path):
    stored = json.loads((HERE / "e6250e5" / name).read_text())
    stored["message"]["hooks"] = "slurm.conf"
    (tmp_path / name).write_text(json.dumps(stored))
    assert READERS[name](tmp_path).hooks is HookState.MISSING


def test_a_running_jobs_ticket_opens_whole():
    stored = (HERE / "4ae5ca3/ticket.txt").read_text().strip()
    assert write_ticket(read_ticket(stored)) == stored
