"""The recipe for Open OnDemand, rendered by Ruby's ERB and submitted to real Slurm."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns
from tests.helpers import ROOT, text_of, wait_for

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(not shutil.which("ruby"), reason="needs ruby")]
APP = ROOT / "etc/ondemand"
SESSION = """
echo ${SLURM_MISO_PROFILE:-no-slice} ${CUDA_VISIBLE_DEVICES:-no-gpu} $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE >draft.$$
mv draft.$$ $SLURM_JOB_ID.seen
until [ -e stop ]; do sleep 0.1; done
"""


def options_for(*fields):
    return json.loads(subprocess.check_output(["ruby", ROOT / "tests/programs/ondemand_options.rb", APP, *fields]))


def test_each_choice_of_the_form_gets_what_it_says(start_cluster):
    cluster = start_cluster(
        pool=True, gpus=2, dedicated=1, models=("H100-80GB",), watch=True, settings={"pinned_may_grow": True}
    )
    choices = re.findall(r'- \[".*", "(.*)"\]', (APP / "form.yml").read_text())
    seen = {}
    for choice in reversed(choices):
        job = cluster.submit(SESSION, *options_for(f"gpu={choice}", "cores=3"), gres=None)
        seen[choice] = wait_for(lambda job=job: text_of(cluster.directory / f"{job}.seen")).split()
    cluster.run("touch", "stop")

    assert {choice: (profile, device.partition("-")[0]) for choice, (profile, device, *_) in seen.items()} == {
        "mig:1g.10gb": ("1g.10gb", "MIG"),
        "mig:2g.20gb": ("2g.20gb", "MIG"),
        "mig:3g.40gb": ("3g.40gb", "MIG"),
        "gpu:1": ("no-slice", "0"),
        "none": ("no-slice", "no"),
    }
    assert {tuple(it[2:]) for it in seen.values()} == {("3", "16384")}
    store = WatchedRuns(Spool(Path(cluster.layout.config().spool)))
    run = wait_for(store.read_all)[0]
    assert (run.is_notebook, run.may_requeue, run.limit_s) == (True, False, 4 * 3600)


def test_a_field_stays_one_option():
    assert options_for('gpu=a"\n- --qos=high', "cores=", "memory_gb=0")[-3:] == [
        "--cpus-per-task=1",
        "--mem=1G",
        '--gres=a"\n- --qos=high',
    ]
