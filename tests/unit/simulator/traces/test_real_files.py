"""Real exports and published traces, against the counts that their sources give."""

import gzip
import json

import pytest

from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.overview import overview
from tests.helpers import SHARED, miso

TRACES = SHARED / "data/traces"
pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="needs the real traces, in ../shared")


@pytest.mark.parametrize(
    ("name", "form", "jobs", "gpu_jobs", "gpu_seconds"),
    [
        ("sacct/parsable2/site-a-2025-09.txt", "sacct", 122, 47, 110_363),
        ("sacct/parsable2/site-a-2024-11.txt", "sacct", 29, 16, 3007),
        ("sacct/parsable2/site-b-multiline.txt", "sacct", 2, 2, 1024 * 79_396 + 256 * 87_356),
        ("sacct/parsable2/site-b-not-utf8.txt", "sacct", 2, 2, 8004),
        ("sacct/json/slurm-21.08.8.json", "sacct-json", 1, 1, 86_301),
        ("sacct/json/slurm-22.05.9.json", "sacct-json", 1, 1, 16 * 124_403),
        ("sacct/json/slurm-23.02.6.json", "sacct-json", 1, 0, 0),
        ("sacct/json/slurm-23.11.5.json", "sacct-json", 1, 0, 0),
        ("sacct/json/slurm-25.11.0-rest-untracked-gpus.json", "sacct-json", 1, 0, 0),
        ("samples/helios-cluster_log.csv", "helios", 3, 3, 36_848 + 4 * 249 + 675_233),
        ("samples/acme-seren.csv", "acme", 2, 2, 936 + 21_544),
        ("samples/acme-kalos.csv", "acme", 2, 2, 64 * (8 + 70)),
    ],
)
def test_each_file_has_its_counts_plain_or_gzipped(tmp_path, name, form, jobs, gpu_jobs, gpu_seconds):
    (tmp_path / "packed").write_bytes(gzip.compress((TRACES / name).read_bytes()))
    for path in (TRACES / name, tmp_path / "packed"):
        it = overview(read_history(path))
        assert (it.format, it.jobs, it.gpu_jobs, it.gpu_seconds) == (form, jobs, gpu_jobs, gpu_seconds)
        assert "unreadable row" not in it.skipped


def test_philly():
    it = json.loads(miso("trace", "info", TRACES / "philly/philly.csv.gz", "--json").stdout)
    assert (it["format"], it["gpu_jobs"], it["single_gpu_jobs"], it["largest_job_gpus"]) == (
        "philly",
        82247,
        76627,
        128,
    )


@pytest.mark.parametrize(("folder", "singles"), [("tuned", 503), ("realistic", 1199)])
def test_pollux(folder, singles):
    each = [overview(read_history(path)) for path in (TRACES / "pollux" / folder).iterdir()]
    assert [(it.format, it.gpu_jobs, it.gpu_seconds) for it in each] == [("pollux", 160, 0)] * 8
    assert sum(it.single_gpu_jobs for it in each) == singles
