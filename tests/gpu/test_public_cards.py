"""The catalogue and the emulated driver, against other people's recordings of real cards."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from slurm_miso import catalogue
from slurm_miso.sandbox.emulator import Emulator

CARDS = tomllib.loads(Path(__file__).with_name("public_cards.toml").read_text(encoding="utf-8"))["card"]
LISTED, ESTIMATED = 0.99, 0.95  # the least part of a recorded slice's memory that we may expect of it
CUT_AND_READ = """
import json, sys
from slurm_miso.nvidia import driver, meters
with driver.session():
    gpu, taken, slices = driver.MigGpu(0), 0, []
    for compute in json.loads(sys.argv[1]):
        profile = next(it for it in gpu.model.profiles if it.compute == compute)
        start = next(at for at in reversed(profile.starts) if not profile.mask(at) & taken)
        taken |= profile.mask(start)
        uuid = gpu.create_compute_instance(gpu.create_instance(profile, start)).uuid
        slices.append({"mib": driver.total_mib(uuid), "sms": profile.sms, "use": meters.read(0, uuid).use})
    names = [it.name for it in gpu.model.profiles]
    card = {"total_mib": driver.total_mib(gpu.uuid), "reset": driver.reset_of(0), "caps": gpu.model.allows_mps_caps}
    print(json.dumps(card | {"names": names, "slices": slices}))
"""


def assert_is_like(recorded, mib, sms, least_part):
    """To expect more than a slice has would put a job where it does not fit."""
    assert least_part * recorded["mib"] <= mib <= recorded["mib"] and sms == recorded.get("sms", sms)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card["product"])
def test_a_whole_card_is_expected_to_have_the_slices_that_it_has(card):
    model = catalogue.likely_model(card["product"], card["total_mib"])
    assert [it.name for it in model.profiles][: len(card["names"])] == card["names"]
    assert model.is_estimate == ("emulated_as" not in card)
    for recorded in card.get("slices", ()):
        profile = next(it for it in model.profiles if it.compute == recorded["compute"])
        assert_is_like(recorded, profile.memory_mib, profile.sms, ESTIMATED if model.is_estimate else LISTED)


@pytest.mark.parametrize("card", [it for it in CARDS if "emulated_as" in it], ids=lambda card: card["product"])
def test_the_emulated_card_can_be_cut_as_the_real_one_was_and_reads_the_same(tmp_path, card):
    emulator, slices = Emulator(tmp_path), card.get("slices", [])
    emulator.create({"n": [card["emulated_as"]]})
    command = [sys.executable, "-c", CUT_AND_READ, json.dumps([it["compute"] for it in slices])]
    read = json.loads(subprocess.check_output(command, env=os.environ | emulator.environment()))
    assert (read["total_mib"], read["names"]) == (card["total_mib"], card["names"])
    assert (read["reset"] == "needed") == (card["architecture"] == "Ampere")
    assert read["caps"] == (card["architecture"] != "Hopper")
    for recorded, emulated in zip(slices, read["slices"], strict=True):
        assert_is_like(recorded, emulated["mib"], emulated["sms"], LISTED)
        assert (emulated["use"] is not None) == card.get("reports_use_in_mig_mode", False)
