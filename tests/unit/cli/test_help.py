"""The shape of `--help`, and the reference that is generated from it."""

import shutil
import subprocess
import sys

import pytest
from click.testing import CliRunner

from slurm_miso.cli import SECTIONS, main
from slurm_miso.cli.manual import as_markdown, pages_of, write_manual
from tests.helpers import ROOT

PAGES = list(pages_of(main))
EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def help_of(name):
    result = CliRunner().invoke(main, [*name.split()[1:], "--help"], terminal_width=78)  # click's share of 80 columns
    assert result.exit_code == 0
    return result.output


def test_every_command_is_in_one_section():
    assert sorted(name for section in SECTIONS.values() for name in section) == main.list_commands(None)


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_a_commands_whole_summary_is_on_one_line(page):
    parent, _, name = page.name.rpartition(" ")
    assert [name, page.summary] in [line.split(maxsplit=1) for line in help_of(parent).splitlines()]


@EACH_PAGE
def test_options_are_described_and_come_in_short_lists(page):
    shown = help_of(page.name)
    for heading, items in page.lists.items():
        assert len(items) <= 10 or heading in SECTIONS, heading
        assert all(text and term.split()[0] in shown for term, text in items), heading


def test_simulate_lists_each_option_under_its_heading():
    blox = help_of("slurm-miso simulate").partition("\nBlox:\n")[2].partition("\n\n")[0]
    assert [line.split()[0] for line in blox.splitlines() if line.startswith("  --")] == [
        "--placement",
        "--admission",
        "--round",
    ]


def test_the_wrapper_loads_no_other_commands_code():
    listing = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{listing}; from slurm_miso.__main__ import main; main()", "run", "--help"]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    ours = {name.removeprefix("slurm_miso.cli.") for name in loaded if name.startswith("slurm_miso.cli.")}
    assert ours == {"user", "admin", "research", "user.run", "options", "options.program_options"}


def test_the_reference_is_current():
    assert (ROOT / "docs/commands.md").read_text() == as_markdown(PAGES), "run `make manual`"


@pytest.mark.skipif(not shutil.which("groff"), reason="needs groff")
def test_the_manual_pages_render_without_warnings(tmp_path):
    assert CliRunner().invoke(write_manual, ["--man", str(tmp_path)]).exit_code == 0
    rendered = {}
    for path in tmp_path.iterdir():
        done = subprocess.run(["groff", "-man", "-ww", "-Tascii", "-P-cbu", path], capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, ""), path.name
        rendered[path.name] = " ".join(done.stdout.split())
    assert len(rendered) == len(PAGES) and "slurm-miso-node-enable-mig.1" in rendered
    assert r"'step (\d+)'" in rendered["slurm-miso-run.1"] and "COMMANDS FOR RESEARCH" in rendered["slurm-miso.1"]
