"""What the watcher concludes about a job, apart from its memory."""

import pytest
from msgspec.structs import replace

from slurm_miso.model.job_kind import Submission, job_kind
from slurm_miso.model.watched import RunEnd
from slurm_miso.node.watch.endings import end_of
from slurm_miso.node.watch.followed import Followed
from slurm_miso.node.watch.jobs import starts_a_notebook
from slurm_miso.node.watch.steps import names_a_gpu
from slurm_miso.node.watch.tally import Tally
from slurm_miso.nvidia.meters import Activity, Reading
from slurm_miso.slurm.submissions import reads_arguments, reads_exported_variables
from tests.unit.node.watch.test_records import HOUR

IDLE = Reading(500, 0.0, "", Activity(0.0, (0.0, 0.0)))
BUSY = Reading(500, 1.0, "", Activity(0.8, (0.6, 0.1)))


def tally_of(*samples, run=HOUR):
    tally = Tally(run)
    for at_s, reading in samples:
        tally.add(at_s, reading)
    return tally


def record_of(*samples, run=HOUR):
    return tally_of(*samples, run=run).record(samples[-1][0], RunEnd.COMPLETED)


def test_the_rate_is_that_of_the_busiest_pipe_while_the_job_works():
    other = replace(BUSY, activity=Activity(0.4, (0.2, 0.5)))
    run = record_of((100, IDLE), (130, BUSY), (140, other), run=replace(HOUR, sm_share=0.5))
    assert (run.sm_activity, run.work_rate) == (0.7, 0.25)


def test_what_was_not_measured_is_none():
    run = record_of((1000, Reading(500, None)))
    assert (run.use, run.idle_s, run.sm_activity, run.work_rate, run.needs_whole_gpu) == (None,) * 5
    assert record_of((10, IDLE)).work_rate is None


def test_only_long_pauses_count_as_idle():
    samples = (500, IDLE), (510, BUSY), (1000, IDLE), (1200, IDLE), (1300, IDLE), (1310, BUSY), (1400, IDLE)
    assert record_of(*samples).idle_s == 790
    assert [tally_of(*samples[:count]).is_idle for count in (3, 4, 6)] == [False, True, False]


@pytest.mark.parametrize(
    ("engines", "step_named_a_gpu", "is_batch", "needs"),
    [
        (("", ""), False, True, ""),
        (("graphics", ""), None, True, "graphics"),
        (("", ""), True, True, "a step that names a GPU"),
        pytest.param(("", ""), None, True, None, id="a step was missed"),
        pytest.param((None, None), False, True, None, id="the engines were never read"),
        pytest.param(("", ""), None, False, "", id="interactive"),
    ],
)
def test_what_a_job_needs_a_whole_gpu_for(engines, step_named_a_gpu, is_batch, needs):
    samples = [(at_s, replace(BUSY, engine=engine)) for at_s, engine in enumerate(engines)]
    followed = Followed("1", 0, was_running=False, tally=tally_of(*samples, run=replace(HOUR, is_batch=is_batch)))
    assert followed.record(9, RunEnd.UNKNOWN, step_named_a_gpu).needs_whole_gpu == needs


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        *((it, True) for it in ("--gpus=1 x", "-n 1 -G1 x", "-G 1 x", "--gres gpu:1 x", "-u --gpus-per-task 1 x")),
        *((it, True) for it in ("--cpus-per-gpu=4 x", "--tres-per-task=gres/gpu=1 x", "--new-flag --gpu-bind=none x")),
        *((it, False) for it in ("python x.py --gpus 1", "-u python -G", "-n1 --exact x --gres=gpu", "-- x --gpus=1")),
        *((it, False) for it in ("--gres=none x", "-p gpu x", "--job-name gpus x", "")),
    ],
)
def test_a_step_that_names_a_gpu(arguments, names):
    assert names_a_gpu(arguments.split(), {"SLURM_GPUS": "1"}) == names
    assert names_a_gpu(arguments.split(), {"SLURM_GRES": "gpu:1"})


@pytest.mark.parametrize(
    ("restarts", "state", "end"),
    [(0, "COMPLETING", RunEnd.UNKNOWN), (0, "TIMEOUT", RunEnd.STOPPED), (1, "COMPLETED", RunEnd.STOPPED)],
)
def test_how_a_run_ended(restarts, state, end):
    assert end_of(0, restarts, state) is end


def test_a_notebook_is_known_by_its_server():
    assert starts_a_notebook("#!/bin/sh\nsrun jupyter-lab --no-browser\n")
    assert not starts_a_notebook("#!/bin/sh\n# was: jupyter lab\njupyter nbconvert --execute a.ipynb\n")


@pytest.mark.parametrize(
    ("script", "arguments", "variables"),
    [
        ('#!/bin/sh\nBATCH=32\npython x.py $BATCH "$SLURM_JOB_ID" $HOME', False, False),
        ('#!/bin/bash\npython x.py "$@"', True, False),
        ("#!/bin/bash\nBATCH=${BATCH:-32}", False, True),
        ("#!/usr/bin/env python\n", True, False),
    ],
)
def test_a_script_that_depends_on_its_command_line(script, arguments, variables):
    assert (reads_arguments(script), reads_exported_variables(script)) == (arguments, variables)


@pytest.mark.parametrize(
    "line",
    [
        *("export HF_TOKEN=hf_ab12CD3", "login --password abc123", "PIN='4821'", "psql postgres://ann:p4ss@host"),
        *("W=3f9a77bc01de", "x sk-proj-AbC12dEfG345hIjK6789", "card 4111111111111111"),
    ],
)
def test_no_digit_of_a_secret_is_kept(line):
    *hidden, size = job_kind([f"#!/bin/sh\n{line}\npython x.py --max_tokens 512"]).numbers
    assert hidden and all(isinstance(number.value, str) for number in hidden)
    assert (size.label, size.value) == ("max_tokens", 512)


def test_unseen_arguments_make_a_kind_of_one_array():
    job = Submission("7", "sweep", "/home/ann", '#!/bin/sh\npython x.py "$1"', command_line=None)
    assert job.kind != replace(job, job_id="8").kind
    assert replace(job, command_line="").kind == replace(job, command_line="", job_id="8").kind
