"""The ledger, the ticket, the spool's files and the configuration."""

import os
import re
import sqlite3
from dataclasses import fields, replace

import pytest

from slurm_miso import assets
from slurm_miso.config import Config, load_config
from slurm_miso.daemon.store import LedgerStore
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import Place
from slurm_miso.model.ledger import JobRecord, Knowledge, Ledger, Leg, Move
from slurm_miso.model.snapshot import Rate
from slurm_miso.model.ticket import Assignment, Budget, Ticket, read_ticket, write_ticket
from slurm_miso.spool.files import BadMessage
from slurm_miso.spool.layout import Spool

PLACE = Place("n1", 0, "3g.20gb", 4)
LEDGER = Ledger(
    {"1": JobRecord(5, Knowledge(rates=(Rate("A100", "3g.20gb", 0.4, 2.5),))), "2_7": JobRecord(6)},
    (Move(9, 1.5, (Leg("1", 0, PLACE, None, "why"),)),),
    last_move=9,
)


def test_the_ledger_comes_back_as_it_was_stored(tmp_path):
    store, later = LedgerStore(tmp_path / "ledger"), replace(LEDGER, jobs={"1": JobRecord(5, why="it's")})
    for ledger in (LEDGER, later):
        store.save(ledger)
        assert LedgerStore(tmp_path / "ledger").load() == ledger
    (tmp_path / "ledger").unlink()
    store.save(later)
    assert LedgerStore(tmp_path / "ledger").load() == later


def test_a_damaged_ledger_is_set_aside(tmp_path):
    (tmp_path / "ledger").write_text("not a database" * 100)
    store = LedgerStore(tmp_path / "ledger")
    assert store.load() == Ledger()
    store.save(LEDGER)
    assert LedgerStore(tmp_path / "ledger").load() == LEDGER and (tmp_path / "ledger.damaged").exists()


def test_a_ledger_from_a_newer_release_is_refused(tmp_path):
    sqlite3.connect(tmp_path / "ledger").execute("PRAGMA user_version = 3").connection.close()
    with pytest.raises(MisoError, match="newer slurm-miso"):
        LedgerStore(tmp_path / "ledger").load()


def test_a_ticket_replaces_the_last_and_leaves_the_sites_own_text():
    first = write_ticket(Ticket("20gb", 5, wrapped=True, note="waiting"), "site: [x]")
    ticket = Ticket(
        "any", 5, log="append", assignment=Assignment(2, PLACE), budget=Budget(60, 0.34, 180), own_nice=-3, note="a"
    )
    second = write_ticket(ticket, first)
    assert read_ticket(second) == ticket
    assert second.startswith("site: [x] slurm-miso: a miso[") and second.count("miso[") == 1
    assert read_ticket(write_ticket(replace(ticket, note="miso[v=1,ask=7,since=0]"))).request == "any"


@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda path: path.symlink_to("/etc/passwd"), id="a link"),
        pytest.param(os.mkfifo, id="a FIFO"),
        pytest.param(lambda path: path.mkdir(), id="a directory"),
        pytest.param(lambda path: path.write_text(" " * 10**6), id="huge"),
        pytest.param(lambda path: path.write_bytes(b'{"version": 1, "message": {"\xff'), id="malformed"),
        pytest.param(
            lambda path: path.write_text('{"version":1,"message":{"run":0,"sequence":1,"rate":-1}}'), id="a lie"
        ),
        pytest.param(lambda path: path.write_text('{"version":2,"message":{"run":0,"sequence":1}}'), id="newer"),
    ],
)
def test_p8_a_spoilt_report_is_refused(tmp_path, spoil):
    spool = Spool(tmp_path)
    spool.create()
    spool.create_job_dir(os.getuid(), "1")
    spoil(spool.job_dir(os.getuid(), "1") / "report.json")
    with pytest.raises(BadMessage):
        spool.read_report(os.getuid(), "1")


def test_the_example_configuration_shows_every_key_with_its_default(tmp_path):
    example = (assets.ETC / "slurm-miso.toml").read_text()
    (tmp_path / "all.toml").write_text("\ufeff" + re.sub(r"(?m)^#(?=\w)", "", example), newline="\r\n")
    assert load_config(tmp_path / "all.toml") == Config("/shared/slurm-miso")
    assert set(re.findall(r"(?m)^#?(\w+) = ", example)) == {key.name for key in fields(Config)} - {"gpus", "pool"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('spool = "/s"\ntick = 1', "Did you mean 'tick_s'"),
        ('spool = "/s"\ntick_s = "fast"', "tick_s = 'fast': expected float"),
        ('spool = "/s"\nmax_restarts = -1', "max_restarts = -1"),
        ('spool = "/s"\ndefault_memory = "half"', "expected a share"),
        ('spool = "s"', "absolute path"),
        ('spool = "/s"\n[gpus]\n"n[2-1]" = [0]', "runs backwards"),
        ('spool = "/s"\n[gpus]\npolicy = "miso"', "Move it above"),
        ("spool = /s", "line 1"),
        ("", "spool is missing"),
        pytest.param("spool = " + "[" * 5000, "nested too deeply", id="deep nesting"),
    ],
)
def test_a_mistake_in_the_configuration_is_named(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(MisoError, match=re.escape(message)):
        load_config(tmp_path / "bad.toml")
