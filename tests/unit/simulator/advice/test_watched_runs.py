import json
from datetime import UTC, datetime

import pytest
from msgspec import structs

from slurm_miso.model.watched import WatchedRun
from slurm_miso.simulator.advice.arrangements import replay
from slurm_miso.simulator.advice.site import Given, site_of
from slurm_miso.simulator.advice.watched import add_watched
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import miso
from tests.unit.policies.routing import kinds
from tests.unit.simulator.advice.histories import HEADER, history, job_rows
from tests.unit.simulator.advice.test_advise import run_of

BEGAN_S = datetime(2025, 3, 1, tzinfo=UTC).timestamp()


def watched_run(job_id, began_s=0, seconds=1200, **fields):
    run = WatchedRun(job_id, job_id, 0, 1000, "train", "n1", 0, 0, "NVIDIA A100-SXM4-40GB", 40960, 2000, 0.05, 100)
    return structs.replace(run, began_s=BEGAN_S + began_s, ended_s=BEGAN_S + began_s + seconds, **fields)


def test_watched_runs_are_matched_by_id_and_date(tmp_path):
    ids = "1", "2_3", "3", "4", "5"
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(it, 0, 1000) for it in ids))
    found = read_history(tmp_path / "h")
    runs = [
        watched_run("1", seconds=300, use=0.1, peak_mib=3000),
        watched_run("1", 5 * 86400, seconds=900, use=0.5, run=1),
        watched_run("2_3", -8 * 3600, raw_id="9"),  # sacct's times are local
        watched_run("3", 90 * 86400),
        watched_run("4", seconds=60, is_partial=True),
        watched_run("5", use=None),
    ]
    assert add_watched(found, runs) == 3
    measured = [(3000, pytest.approx(0.4)), (2000, 0.05), (None, None), (None, None), (2000, None)]
    assert [(it.memory_mib, it.mean_use) for it in found.records] == measured


def test_the_command_reads_a_spools_records(tmp_path):
    path, spool = history(tmp_path / "history", 4), tmp_path / "spool"
    spool.mkdir()
    assert "has no folder 'watched'" in miso("advise", path, "--watched", spool).stderr
    for job_id in "12":
        WatchedRuns(Spool(spool)).append(watched_run(job_id))
    assert json.loads(miso("advise", path, "--watched", spool / "watched", "--json").stdout)["jobs_with_mean_use"] == 2


def test_with_records_only_a_job_that_passes_their_rules_is_routed(tmp_path):
    (tmp_path / "h").write_text(HEADER + "".join(job_rows(str(number), 0, 3600) for number in range(1, 14)))
    found = read_history(tmp_path / "h")
    runs = *kinds.runs(10), *kinds.runs(2, first=11, may_requeue=False)
    add_watched(found, [structs.replace(it, began_s=BEGAN_S, ended_s=BEGAN_S + 3600) for it in runs])
    site = site_of(found, Given(1), ())
    assert [job.id for job in site.history if job.kind] == [str(it) for it in range(1, 11)]
    assert replay(run_of(site, "routed")).figures["sliced"] == 5 / 13
