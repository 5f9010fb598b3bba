"""What each back end must do, against real Slurm."""

import os
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec

import psutil
import pytest

from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import State
from slurm_miso.model.geometry import Place
from slurm_miso.model.ticket import Assignment
from slurm_miso.slurm import backend, library
from slurm_miso.slurm.commands import SlurmCommands
from tests.helpers import WHOLE, assert_each_step_ran_once, wait_for

pytestmark = pytest.mark.slurm
PYSLURM = [pytest.mark.pyslurm, pytest.mark.skipif(not find_spec("pyslurm"), reason="see `make test-pyslurm`")]
each_backend = pytest.mark.parametrize("name", ["commands", pytest.param("pyslurm", marks=PYSLURM)])
PLACE = Place("n2", 0, "3g.20gb", 4)


def with_pyslurm(test):
    return PYSLURM[0](PYSLURM[1](test))


def connect(name, cluster):
    return backend.connect(Config("/", slurm_backend=name), cluster.environment)


def find(slurm, job_id):
    return next((job for job in slurm.cluster().jobs if job.id == job_id), None)


def await_job(slurm, job_id, holds):
    return wait_for(lambda: (job := find(slurm, job_id)) and holds(job) and job)


def admit(slurm, job, **more):
    ticket = replace(job.ticket, assignment=Assignment(job.run, PLACE), note="a note, with = and 'quotes'")
    slurm.update(Update(job, "admit", "", ticket=ticket, gated=False, node="n2", compute=3, mig_type="g0", **more))


@each_backend
def test_it_reads_what_was_submitted(start_cluster, name):
    ranks = "PreemptType=preempt/partition_prio", "PreemptMode=REQUEUE", "PartitionName=owner Nodes=ALL PriorityTier=9"
    cluster = start_cluster(nodes=2, daemon=False, slurm_lines=("Licenses=mig_slice:1,matlab:2", *ranks))
    slurm = connect(name, cluster)
    plain = cluster.submit("sleep 600", gres=None)
    options = "-c3", "--mem=2G", "-t90", "--nice=5", "-Lmatlab:2", "-xn1", "--no-requeue", "--comment=a|b\x1fc"
    full = cluster.submit("true", *options, gres="mig:20gb")
    held, dependant = cluster.submit("true", "-Hpowner"), cluster.submit("true", f"--dependency=afterok:{plain}")
    whole_node, array = cluster.submit("true", "--exclusive"), cluster.submit("true", "--array=0-4:2,9%2")

    seen = slurm.cluster()
    jobs = {job.id: job for job in seen.jobs}
    assert set(jobs) == {full, held, dependant, whole_node, *(f"{array}_{task}" for task in (0, 2, 4, 9))}
    job = jobs[full]
    assert (job.ticket.request, job.waiting, job.uid, job.run, job.compute) == ("20gb", True, os.getuid(), 0, 3)
    assert (job.cpus, job.ram_mib, job.limit_s, job.used_s, job.nice) == (3, 2048, 5400, 0, 5)
    assert (job.own_licences, job.other_gres, job.excluded, job.partitions) == (("matlab:2",), (), ("n1",), ("main",))
    assert (job.batch, job.requeue, job.exclusive, job.stopped_by) == (True, False, False, "")
    assert [(it.tier, it.preempt_mode) for it in (job, jobs[held])] == [(1, "requeue"), (9, "")]
    assert abs(job.submitted_s - job.ticket.since) <= 1
    assert (jobs[held].stopped_by, jobs[dependant].stopped_by) == ("JobHeldUser", "Dependency")
    assert (jobs[whole_node].exclusive, jobs[whole_node].limit_s, jobs[f"{array}_0"].array_limit) == (True, None, 2)
    assert [(node.name, node.usable, node.cpus) for node in seen.nodes.values()] == [("n1", True, 64), ("n2", True, 64)]
    assert not seen.logs_append and seen.gate_until_s > seen.now_s + 300 * 86400


@each_backend
def test_a_job_that_waits_for_a_gpu_is_not_taken_for_one_that_waits_for_cpus(start_cluster, name):
    cluster = start_cluster(pool=True, daemon=False)
    slurm = connect(name, cluster)
    cluster.submit("touch full.began; sleep 600", "-c64", gres=None)
    wait_for(lambda: cluster.has_begun("full"))
    for options in (["--gpus=1", "-c3"], ["--gpus-per-task=1", "-n1", "-c4", "--array=1-2"], ["-c5"]):
        cluster.submit("true", *options, gres=None)
    assert [request.cpus for request in slurm.cluster().cpu_requests] == [5]


@each_backend
@pytest.mark.parametrize("task", ["", "_1"], ids=["a job", "an array task"])
def test_it_admits_gates_and_requeues_one_job(start_cluster, name, task):
    cluster = start_cluster(nodes=2, daemon=False)
    slurm = connect(name, cluster)
    base = cluster.submit("echo $SLURM_MISO_PROFILE >> ran; sleep 600", *["--array=0-1"] * bool(task))
    job_id = base + task
    admit(slurm, find(slurm, job_id), limit_s=420, nice=-7)
    job = await_job(slurm, job_id, lambda job: job.state is State.RUNNING)
    assert (job.place, job.gated, job.own_licences, job.compute, job.limit_s, job.nice) == (
        PLACE,
        False,
        (),
        3,
        420,
        -7,
    )
    assert (slurm.runs_on("n1"), slurm.runs_on("n2")) == (set(), {(job_id, 0)})
    wait_for((cluster.directory / "ran").exists)

    slurm.requeue(job)  # not gated, so it would start again by itself
    slurm.update(Update(job, "gate", "", gated=True, nice=0))
    slurm.requeue(replace(job, run=5))
    job = find(slurm, job_id)
    assert (job.state, job.run, job.gated, job.nice) == (State.RUNNING, 0, True, 0)

    slurm.requeue(job)
    job = await_job(slurm, job_id, lambda job: job.waiting and slurm.cluster().now_s >= job.submitted_s + 1)
    assert job.run == 1
    admit(slurm, job, start_now=True, nice=-100)
    wait_for(lambda: (cluster.directory / "ran").read_text() == "3g.20gb\n" * 2)
    assert [(it.waiting, it.run) for it in slurm.cluster().jobs if it.id != job_id] == [(True, 0)] * bool(task)

    cluster.run("scancel", base)
    wait_for(lambda: not slurm.cluster().jobs)
    with pytest.raises(MisoError, match=r"already finished|Invalid job id|not pending"):
        admit(slurm, job)
    cluster.run("scontrol", "delete", "ReservationName=slurm-miso")
    assert slurm.cluster().gate_until_s is None
    slurm.shut_gate()
    assert slurm.cluster().gate_until_s


@each_backend
def test_a_jobs_other_gres_survives_admission(start_cluster, name):
    cluster = start_cluster(nodes=2, daemon=False, slurm_lines=("GresTypes=mig,scratch",))
    conf = cluster.layout.slurm_conf
    conf.write_text(conf.read_text().replace("Gres=mig:g0:7", "Gres=mig:g0:7,scratch:fast:8G"))
    with conf.with_name("gres.conf").open("a") as gres:
        gres.write("Name=scratch Type=fast Count=8G Flags=CountOnly\n")
    cluster.run("slurm-miso", "sandbox", "restart")
    slurm, job_id = connect(name, cluster), cluster.submit("sleep 600", gres="mig,scratch:fast:2G")
    admit(slurm, find(slurm, job_id))
    job = await_job(slurm, job_id, lambda job: job.state is State.RUNNING)
    assert (job.compute, job.other_gres) == (3, ("scratch:fast:2G",))


def test_salloc_has_its_slice_before_any_step_if_the_site_runs_prologs_then(start_cluster):
    cluster = start_cluster(slurm_lines=["PrologFlags=Alloc"])
    script = "until slurm-miso status --json | grep -q '\"start\"'; do sleep 0.1; done"
    cluster.run("salloc", "--gres=mig:2", "timeout", 60, "sh", "-c", script)


@with_pyslurm
@pytest.mark.parametrize(("choice", "used"), [("auto", "pyslurm"), ("commands", "Slurm's commands")])
def test_a_full_resize(start_cluster, choice, used):
    cluster = start_cluster(settings={"slurm_backend": choice})
    job = cluster.train("a")
    cluster.shrink_and_grow("a")
    assert cluster.job(job).items() >= {"profile": WHOLE, "restarts": 2}.items()
    cluster.release("a")
    assert cluster.ended(job) == "COMPLETED"
    assert_each_step_ran_once(cluster.directory, "a")
    assert f"through {used}" in cluster.daemon_log() and "not done" not in cluster.daemon_log()
    cluster.assert_clean()


@with_pyslurm
def test_both_back_ends_read_the_same(start_cluster):
    cluster = start_cluster(accounting=True)
    cluster.occupy("runs", "--mem-per-cpu=300", "-c2", gres="mig:7")
    wait_for(lambda: cluster.has_begun("runs"))
    for options in (["--begin=now+1hour"], ["--array=1-3"], ["--hold", "-t1-2"], ["--mem=0"]):
        cluster.submit("true", *options)
    commands, pyslurm = (connect(name, cluster) for name in ("commands", "pyslurm"))

    def read(slurm):
        return sorted((replace(job, used_s=0) for job in slurm.cluster().jobs), key=lambda job: job.id)

    try:
        wait_for(lambda: read(commands) == read(pyslurm), 20)  # reasons and notes take a moment to settle
    except AssertionError:
        assert read(commands) == read(pyslurm)
    assert len(read(pyslurm)) == 7 and read(pyslurm)[0].qos == "normal"


@with_pyslurm
def test_a_dead_or_hung_worker_costs_one_call(start_cluster, monkeypatch):
    cluster = start_cluster(daemon=False)
    slurm, job = connect("pyslurm", cluster), cluster.submit("true")
    (worker,) = (it for it in psutil.Process().children() if slurm._worker._process.pid == it.pid)
    worker.send_signal(signal.SIGSTOP)
    with monkeypatch.context() as patch, pytest.raises(MisoError, match="gave no answer"):
        patch.setattr(library, "TIMEOUT_S", 0.5)
        slurm.cluster()
    assert not worker.is_running() and find(slurm, job)


@pytest.mark.parametrize(
    ("module", "why"),
    [
        pytest.param("import os; os._exit(1)", "pyslurm stopped", id="it ends the process"),
        pytest.param(
            "__version__ = '18.8.1'\nclass Job: gres_per_node = None", "is for Slurm 18.08", id="another release"
        ),
    ],
)
def test_an_unusable_pyslurm_is_passed_over_or_named(tmp_path, monkeypatch, caplog, module, why):
    (tmp_path / "pyslurm.py").write_text(module)
    (tmp_path / "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pyslurm", raising=False)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "SLURM_CONF": str(tmp_path / "slurm.conf")}
    assert type(backend.connect(Config("/"), environment)) is SlurmCommands and why in caplog.text
    with pytest.raises(MisoError, match=f'slurm_backend is "pyslurm", but .*{why}'):
        backend.connect(Config("/", slurm_backend="pyslurm"), environment)


def test_a_reader_that_has_seen_the_queue_before_agrees_with_a_new_one(start_cluster):
    cluster = start_cluster(nodes=2, daemon=False)
    reader, single, array = SlurmCommands(cluster.environment), cluster.submit("true"), cluster.submit("true", "-a1-4")
    edits = (
        (single, "ExcNodeList=n1"),
        (array, "ArrayTaskThrottle=2"),
        (f"{array}_2", "Nice=9"),
        (single, "TimeLimit=7"),
    )
    for job, edit in edits:
        before = reader.cluster().jobs
        cluster.run("scontrol", "update", f"JobId={job}", edit)
        wait_for(lambda: reader.cluster().jobs == SlurmCommands(cluster.environment).cluster().jobs)
        assert reader.cluster().jobs != before
