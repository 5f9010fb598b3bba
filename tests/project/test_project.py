"""The layers, the docs and the wheel."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest

from slurm_miso.cli import main
from tests.helpers import ROOT, miso

LAYERS = (
    "errors assets job portable",
    "model",
    "catalogue config speed",
    "policies control",
    "slurm nvidia spool traces",
    "calibration daemon node runner simulator status training",
    "site",
    "sandbox",
    "cli",
    "__main__",
)
DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_imports_point_only_downward():
    level = {name: number for number, names in enumerate(LAYERS) for name in names.split()}
    for path in ROOT.glob("slurm_miso/**/*.py"):
        own = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("slurm_miso"):
                for name in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert name == own or level[name] < level[own], f"{path} imports {name}"


@pytest.mark.parametrize("module", ["slurm_miso.node.__main__", "slurm_miso.cli.commands.run"])
def test_the_hooks_and_the_wrapper_load_nothing_heavy(module):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not {"numpy", "rich", "sqlite3"} & set(loaded.split())


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_the_docs_name_only_files_and_commands_that_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / link).exists(), link
    assert set(
        re.findall(r"(?m)(?:`|^)slurm-miso ([a-z]+)(?=[ `]|$)", "\n".join(re.findall(r"(?s)```.*?```|`[^`]+`", text)))
    ) <= set(main.list_commands(None))


@pytest.mark.parametrize("command", main.list_commands(None))
def test_every_command_is_documented(command):
    assert miso(command, "--help").returncode == 0
    assert any(f"slurm-miso {command}" in page.read_text() for page in DOCS)


def test_the_wheel_ships_the_hooks_the_examples_and_the_stand_in(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    shipped = [
        "sandbox/nvml.c",
        "data/miso/LICENSE",
        "shipped/prolog_epilog/prolog",
        "shipped/etc/slurm.conf",
        "shipped/wrappers/train.py",
    ]
    assert {f"slurm_miso/{name}" for name in shipped} <= names
