"""What the docs of the released commit, e6250e5, show still exists. The lists beside this file were taken from them."""

import pkgutil
from dataclasses import fields
from pathlib import Path

import click
import pytest

from slurm_miso.cli import main
from slurm_miso.config import Config

HERE = Path(__file__).parent
IMPORTS = [
    "slurm_miso.policies:Plan",
    "slurm_miso.policies:PlanBuilder",
    "slurm_miso.policies:PolicyDefinition",
    "slurm_miso.policies:validate",
    "slurm_miso.sandbox.emulator:Emulator",
    "slurm_miso.simulator.whole_site:simulate_site",
]


@pytest.mark.parametrize("line", (HERE / "commands.txt").read_text().splitlines(), ids=lambda it: it.split(" -")[0])
def test_a_command_has_its_flags(line):
    command, flags = main, {word for word in line.split() if word.startswith("-")}
    for name in line.split(" -")[0].split():
        command = command.get_command(click.Context(command), name)
        assert command, name
    assert flags <= {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}


def test_the_configuration_has_its_keys():
    assert set((HERE / "keys.txt").read_text().split()) <= {key.name for key in fields(Config)}


@pytest.mark.parametrize("name", IMPORTS)
def test_a_name_can_be_imported(name):
    assert pkgutil.resolve_name(name)
