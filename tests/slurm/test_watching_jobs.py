"""The watcher, on real Slurm."""

import json
import os
from pathlib import Path

import pytest

from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import gpu_user, wait_for

pytestmark = pytest.mark.slurm


def test_one_gpu_jobs_are_measured_and_only_their_owners_see_them(start_cluster):
    cluster = start_cluster(pool=True, gpus=3, dedicated=1, watch=True)
    store = WatchedRuns(Spool(Path(cluster.layout.config().spool)))
    owner = 1 if os.geteuid() == 0 else None
    small = cluster.submit(gpu_user(3000, 5, 3), "--job-name=sweep-7 [red]\x1b", gres="gpu:1", user=owner)
    busy = cluster.submit(gpu_user(3000, 95, 3), "--gpus=1", "--array=4", gres=None) + "_4"
    sliced = cluster.submit(gpu_user(2000, 5, 3), gres="mig:1")
    others = [cluster.submit("sleep 1", gres=gres) for gres in (None, "gpu:2")]
    assert {cluster.ended(job) for job in (small, busy, sliced, *others)} == {"COMPLETED"}
    wait_for(lambda: len(store.read_all()) >= 3 and not cluster.run("squeue", "-h").stdout)

    runs = {run.job_id: run for run in store.read_all()}
    assert {job: run.peak_mib for job, run in runs.items()} == {small: 3000, busy: 3000, sliced: 2000}
    assert 0 < runs[small].use <= 0.05 and 0.4 < runs[busy].use <= 0.95 and runs[sliced].use is None
    assert (runs[small].profile, bool(runs[sliced].profile)) == ("", True)

    report = json.loads(cluster.run("slurm-miso", "watched", "--json").stdout)
    assert (report["total"]["jobs"], report["total"]["fitting_jobs"]) == (3, 1)
    assert (report["rows"][0]["kind"], report["rows"][0]["fits"]) == ("sweep-# [red]\x1b", "1g.5gb")
    assert "sweep-# [red]?" in cluster.run("slurm-miso", "watched").stdout
    assert "already being watched" in cluster.run("slurm-miso", "node", "watch", check=False).stderr
    if owner:
        own = json.loads(cluster.run("slurm-miso", "watched", "--by=job", "--json", user=owner).stdout)
        assert [row["kind"] for row in own["rows"]] == [small]
        assert "only an operator" in cluster.run("slurm-miso", "watched", "--user=root", user=owner, check=False).stderr
        readable = cluster.run("grep", "-rl", "peak_mib", cluster.layout.config().spool, user=2, check=False)
        assert readable.stdout == ""
