import html
import re
import shutil
import subprocess

import pytest

from slurm_miso import catalogue
from slurm_miso.simulator.experiment import Setup, simulate
from slurm_miso.simulator.results import times_of
from slurm_miso.simulator.schedule import plot_data_of, schedule_on_slices
from slurm_miso.simulator.traces.jobs import TraceJob
from tests.helpers import miso
from tests.unit.simulator.advice.histories import history

NAME = "<script>document.title='ran'</script><img src=x>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    path = history(folder / "<b>$a^$.txt", 16, name=NAME)
    done = miso("advise", path, "--gpus", 2, "--report", folder / "advice.html", "--plots", folder)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_page_needs_no_other_file_and_keeps_names_as_text(folder):
    page = (folder / "advice.html").read_text()
    assert NAME in html.unescape(page) and "<script" not in page and "<b>" not in page
    assert re.findall(r'(?:src|href)="([^;"]*)', page) == ["data:image/svg+xml"] * 4


def test_the_page_has_what_a_director_needs(folder):
    page = (folder / "advice.html").read_text()
    assert re.search(r'class="headline">With no job changed[^<]*assumed GPU memory', page)
    assert all(it in page for it in ("2025-03-01", "GPU-hours freed", "Mean JCT, min", "not run on hardware"))
    assert not re.search(r"<td>[^<]*\d (s|min|h|d)</td>", page)


def test_the_plots_are_saved_as_png_or_pdf(folder):
    miso(
        "compare",
        next(folder.glob("*.txt")),
        "--gpus",
        2,
        "--policy",
        "whole",
        "--plots",
        folder,
        "--plot-format",
        "pdf",
    )
    for name in ("timeline", "jct-against-load", "jct-distribution", "gpus-over-time"):
        assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (folder / f"{name}.pdf").read_bytes().startswith(b"%PDF")


def test_the_series_follow_the_schedule():
    setup = Setup(catalogue.gpu_model("A100-40GB"), 1)
    jobs = [TraceJob("a", 0, 100, "bert_8"), TraceJob("b", 50, 100, "bert_8"), TraceJob("c", 300, 100, "bert_8")]
    segments = simulate(setup, "whole", jobs).segments
    schedule = schedule_on_slices(setup, times_of(jobs, segments, {}), segments, [0])
    it = plot_data_of(schedule, schedule.job_times)
    assert [(it.wanted_gpus[at], it.free_gpus[at]) for at in (10, 60, 150, 250)] == [(1, 0), (2, 0), (1, 0), (0, 1)]
    assert (it.jct_s, [bar[:2] for bar in it.bars]) == ([100, 100, 150], [(0, 100), (100, 200), (300, 400)])


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_draws_every_plot_and_runs_no_name(folder, tmp_path):
    # The frame around the page reports what the browser made of it.
    (folder / "frame.html").write_text(
        '<iframe src="advice.html" onload="const page = this.contentDocument; document.body.textContent = ['
        "page.scripts.length, [...page.images].map(it => it.naturalWidth > 0), page.body.innerText"
        "].join('|')\"></iframe>"
    )
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --allow-file-access-from-files"
    command = [
        "chromium",
        *flags.split(),
        f"--user-data-dir={tmp_path}",
        "--dump-dom",
        (folder / "frame.html").as_uri(),
    ]
    seen = html.unescape(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert "0|true,true,true,true|" in seen and NAME in seen
