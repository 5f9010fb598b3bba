"""What each entry point loads, the docs and the wheel."""

import re
import subprocess
import sys
import zipfile

import pytest

from slurm_miso.cli import main
from tests.helpers import ROOT, miso

DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("command", ["daemon", "node"])
def test_what_root_runs_loads_no_research_code(command):
    """The command line imports its commands by name, which import-linter cannot follow."""
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    start = f"{listing}; from slurm_miso.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", start, command, "--help"], capture_output=True, text=True, check=True)
    loaded = set(done.stderr.split())
    assert f"slurm_miso.cli.admin.{command}" in loaded
    assert not loaded & {"slurm_miso.policies", "numpy", "slurm_miso.simulator", "matplotlib", "jinja2"}


def test_without_the_plots_extra_only_plots_are_missing(tmp_path):
    def run(*arguments):
        start = (
            "import sys; sys.modules.update(matplotlib=None, jinja2=None); import slurm_miso.__main__ as m; m.main()"
        )
        return subprocess.run([sys.executable, "-c", start, *arguments], capture_output=True, text=True, cwd=tmp_path)

    (tmp_path / "t.csv").write_text(run("generate", "--jobs=3").stdout)
    assert run("--help").returncode == run("compare", "t.csv", "--gpus=1", "--policy=whole").returncode == 0
    for refused in (run("compare", "t.csv", "--gpus=1", "--report=r.html"), run("calibrate", "--plot=p.png", "true")):
        assert refused.returncode == 1 and refused.stderr.count("\n") == 1 and "slurm-miso[plots]" in refused.stderr
    swept = run("sweep", "--policy=whole", "--load=9", "--jobs=3", "--gpus=1", "--out=out")
    assert swept.returncode == 0 and "no report was written" in swept.stderr


@pytest.mark.parametrize("module", ["slurm_miso.node.__main__", "slurm_miso.cli.user.run"])
def test_the_hooks_and_the_wrapper_load_nothing_heavy(module):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not {"numpy", "rich", "sqlite3"} & set(loaded.split())
    assert ".node." not in module or "importlib.metadata" not in loaded.split()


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


def test_the_wheel_ships_the_hooks_the_examples_and_the_emulator(tmp_path):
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
