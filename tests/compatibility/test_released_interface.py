"""Programs that were written against the released commit still run. Additions are fine; removals are not.

record.py made the lists in released/. tests/formats covers the ledger, the history and the spool's messages.
"""

import importlib
import json
from pathlib import Path

import msgspec
import pytest

from slurm_miso.config import load_config
from slurm_miso.install.manifest import read_manifest
from slurm_miso.model.ticket import read_ticket, write_ticket
from slurm_miso.node.config_fallback import load_config_or_cached
from slurm_miso.node.records import RecordFile
from slurm_miso.wrapper.journal import Journal
from tests.compatibility import interface
from tests.compatibility.tour import take_tour
from tests.formats.test_formats import as_json, assert_holds_all_of


def released(name):
    return json.loads((Path(__file__).parent / f"released/{name}.json").read_text())


def missing(before, now):
    return {name: lost for name, items in before.items() if (lost := set(items) - set(now[name]))}


@pytest.mark.parametrize(("module", "functions"), released("signatures").items(), ids=released("signatures"))
def test_every_released_call_is_still_accepted(module, functions):
    present = interface.signatures(module)
    for name, before in functions.items():
        now, count = present[name], len(before["positional"])
        assert now["positional"][:count] == before["positional"], name
        assert set(before["keyword"]) <= {*now["keyword"], *now["positional"]}, name
        assert set(before["variadic"]) <= set(now["variadic"]), name
        added = {*now["positional"][count:], *now["keyword"]} - set(before["keyword"])
        assert all("=" in parameter for parameter in added), f"{name} has a new required parameter"
        assert "*" not in before["variadic"] or len(now["positional"]) == count, name


@pytest.mark.parametrize("name", ["rehearse", "as_lines", "Findings"])
def test_names_of_a_module_that_became_a_package_are_importable(name):
    assert callable(getattr(importlib.import_module("slurm_miso.wrapper.rehearsal"), name))


@pytest.mark.parametrize(("command", "before"), released("commands").items(), ids=released("commands"))
def test_every_released_command_line_means_the_same(command, before):
    now = interface.commands()[command]
    for spelling, facts in before["options"].items():
        present = now["options"][spelling]
        for fact in ("takes_value", "default"):
            assert present.get(fact) == facts.get(fact), spelling
        for fact in ("choices", "variables"):
            assert set(facts.get(fact, ())) <= set(present.get(fact, ())), spelling
        assert present.get("repeats", False) >= facts.get("repeats", False), spelling
    for spelling, present in now["options"].items():
        assert not present.get("required") or before["options"].get(spelling, {}).get("required"), spelling
    assert now["arguments"][: len(before["arguments"])] == before["arguments"]
    assert not any(argument["required"] for argument in now["arguments"][len(before["arguments"]) :])


def test_every_released_key_is_accepted_and_keeps_its_default(tmp_path):
    keys = released("configuration")
    (tmp_path / "site.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
    assert_holds_all_of(as_json(load_config(tmp_path / "site.toml")), keys)
    # The one default that has changed: a pinned job now uses idle room, unless the site sets this key to false.
    assert_holds_all_of(interface.configuration(), keys | {"pinned_may_grow": True})


def test_every_released_variable_is_still_used():
    assert not set(released("variables")) - set(interface.variables())


def test_json_fields_and_files_of_the_offline_commands(tmp_path):
    assert not missing(released("offline"), interface.offline_outputs(tmp_path))


@pytest.mark.slurm
def test_metrics_variables_and_json_fields_of_a_cluster(open_directory):
    assert not missing(released("cluster"), take_tour(open_directory)["seen"])


@pytest.mark.parametrize("name", ["installed.json", "slices.json", "config.json", "stints.json"])
def test_a_stored_file_opens_whole(name, tmp_path):
    stored, journal = released("stored")[name], Journal(tmp_path / "job", "1", 1, 0, "1-0")
    directory = journal.directory
    directory.mkdir(parents=True)
    (directory / name).write_bytes(msgspec.json.encode(stored))
    readers = {
        "installed.json": lambda: read_manifest(directory / "slurm-miso.toml"),
        "slices.json": RecordFile(directory).read,
        "config.json": lambda: load_config_or_cached(directory / "missing.toml", directory),
        "stints.json": journal.stints,
    }
    assert_holds_all_of(as_json(readers[name]()), stored.get("message", stored))


def test_a_running_jobs_ticket_opens_whole():
    stored = released("stored")["ticket"]
    assert write_ticket(read_ticket(stored)) == stored
