"""Jobs that ask for `gpu:1` get a slice late, and their own request back if anything goes wrong."""

import os
import sys
from collections import defaultdict
from dataclasses import replace
from functools import partial

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.model.actions import Update
from slurm_miso.model.geometry import Place
from slurm_miso.model.precedence import Precedence
from slurm_miso.model.ticket import Assignment, Budget
from slurm_miso.slurm import one_gpu_listing, own_request
from slurm_miso.slurm.commands import SlurmCommands
from tests.helpers import text_of, wait_for
from tests.routing import TASK, await_ends, explained, leases, needs_recent_slurm, request_of

pytestmark = [pytest.mark.slurm, needs_recent_slurm]
PROGRAM = f"{sys.executable} -IS {TASK}"
NOBODY = 65534


def runs_of(cluster, name, task):
    return text_of(cluster.directory / f"{name}.{task}.runs").split()


def give_slice(cluster, job_id):
    """Makes the daemon's edit. Returns the job as the daemon would see it next."""
    slurm = SlurmCommands(cluster.environment)
    (row,) = one_gpu_listing.read_rows(slurm.shell, "--array", f"--jobs={job_id}")
    job = one_gpu_listing.job_of(row, Precedence())
    place, budget = Place("n1", 0, "1g.5gb", 0), Budget(300, 0.125, 2400)
    ticket = replace(job.ticket, assignment=Assignment(0, place), budget=budget, own_nice=job.nice)
    edits = {"gated": False, "node": "n1", "compute": 1, "mig_type": "g0", "limit_s": 2400, "nice": -100}
    slurm.update(Update(job, "admit", "for a test", ticket=ticket, **edits))
    return next(it for it in slurm.jobs() if it.id == job_id)


def test_proved_sweeps_get_slices_and_a_task_that_a_slice_has_harmed_is_run_again(start_cluster):
    cluster = start_cluster(pool=True, route=True, gpus=8)
    scripts = {
        "fine": f"srun {PROGRAM} fine",
        "dies": f"{PROGRAM} dies 6 dies",
        "hidden": f"{PROGRAM} hidden 6 dies > hidden-$SLURM_ARRAY_TASK_ID.log 2>&1\necho done",
        "halves": f"{PROGRAM} halves 6 halves",
        "says": f"{PROGRAM} says 6 falls-back",
        "once": f"echo $SLURM_ARRAY_TASK_ID >> once.begun\n{PROGRAM} once",
    }
    requests = defaultdict(lambda: ["--gpus=1"], fine=["--gpus-per-task=1", "--ntasks=1"])
    arrays = {
        name: cluster.submit(script, "--array=1-6", "--hold", "--time=5", *requests[name], "-J", name, gres=None)
        for name, script in scripts.items()
    }
    last = {name: f"{array}_6" for name, array in arrays.items()}
    asked = request_of(cluster, last["dies"])
    assert "0 of the 5 jobs that prove a kind" in explained(cluster, last["fine"])
    cluster.run("scontrol", "release", ",".join(f"{array}_[1-5]" for array in arrays.values()))
    await_ends(cluster, {f"{array}_{task}" for array in arrays.values() for task in range(1, 6)})
    wait_for(lambda: "(rule: Useful)" in explained(cluster, last["says"]))
    after = cluster.submit("true", f"--dependency=afterok:{last['dies']}", "--kill-on-invalid-dep=yes", gres=None)

    cluster.occupy("most", gres="gpu:7"), cluster.occupy("rest", gres="gpu:1")
    wait_for(lambda: cluster.has_begun("most") and cluster.has_begun("rest"))
    cluster.run("scontrol", "release", ",".join(last.values()))
    wait_for(lambda: "submit a lease" in cluster.daemon_log())
    assert request_of(cluster, last["dies"]) == asked
    assert "line 2 of the batch script would add to a file again" in explained(cluster, last["once"])
    if os.geteuid() == 0:
        assert "only its owner is told" in explained(cluster, last["once"], user=NOBODY)
    cluster.release("rest")
    wait_for(lambda: all(runs_of(cluster, name, 6) for name in scripts if name != "once"))
    cluster.release("most")

    assert {cluster.ended(job) for job in (*last.values(), after)} == {"COMPLETED"}
    harmed = "dies", "hidden", "halves", "says"
    expected = {"fine": ["slice"], "once": ["whole"], **{name: ["slice", "whole"] for name in harmed}}
    assert {name: runs_of(cluster, name, 6) for name in scripts} == expected
    assert {text_of(cluster.directory / f"{name}.6") for name in harmed} == {"trained with 30000 MiB\n"}
    assert request_of(cluster, last["dies"]) == asked
    assert "on a 1g.5gb slice, and was started again" in explained(cluster, last["dies"])
    assert "met the memory of a 1g.5gb slice" in explained(cluster, last["halves"])
    assert "(rule: Proved)" in explained(cluster, f"{arrays['fine']}_1")
    cluster.assert_clean()


def test_the_edit_is_undone_exactly_and_strands_no_job_when_the_daemon_has_died(start_cluster):
    cluster = start_cluster(pool=True, route=True, daemon=False, nodes=2)
    slurm = SlurmCommands(cluster.environment)
    forms = (
        "--gres=gpu --comment=mine --nice=7",
        "--gpus=1 --nodelist=n1 --exclude=n2",
        "--gpus-per-task=1 --ntasks=1 --cpus-per-task=2",
        "--gpus-per-node=1 --array=3",
    )
    for options in forms:
        job = cluster.submit("true", "--hold", "--time=5", *options.split(), gres=None) + "_3" * ("array" in options)
        asked = request_of(cluster, job)
        routed = give_slice(cluster, job)
        assert not any("gpu" in it for it in request_of(cluster, job) if it.startswith("Tres"))
        slurm.give_back(routed)
        assert request_of(cluster, job) == asked

    # Slurm starts these tasks just before an edit arrives.
    for number, options in enumerate(([], ["--exclude=n2"])):
        array = cluster.submit(f"touch {number}.began; sleep 2", "--array=1", "--hold", *options, gres="gpu:1")
        after = cluster.submit("true", f"--dependency=afterok:{array}", "--kill-on-invalid-dep=yes", gres=None)
        slurm.give_back(give_slice(cluster, f"{array}_1"))
        cluster.run("scontrol", "release", array)
        wait_for(partial(cluster.has_begun, str(number)))
        with pytest.raises(MisoError, match="no longer pending"):
            own_request.edit_pending(slurm.shell, f"{array}_1", {"Gres": "mig:g0:1", "ReqNodeList": "n1"})
        assert cluster.ended(after) == "COMPLETED"

    # Its slice cannot be cut, since no GPU has been borrowed.
    job = cluster.submit('echo "ran on GPU $SLURM_JOB_GPUS"', "--hold", "--time=5", gres="gpu:1")
    give_slice(cluster, job)
    cluster.run("scontrol", "release", job)
    assert (cluster.ended(job), cluster.log(job)) == ("COMPLETED", "ran on GPU 0\n")


def test_a_sweep_that_needs_whole_gpus_is_never_touched_and_explain_names_each_rule(start_cluster):
    cluster = start_cluster(pool=True, route=True, gpus=3)
    sweep = cluster.submit(f"{PROGRAM} large $SLURM_ARRAY_TASK_ID", "--array=1-12", gres="gpu:1")
    rules = {
        "--comment=whole-gpu": "its owner has asked for a whole GPU (rule: Kept)",
        "--export=ALL,SLURM_MISO_ROUTE=off": "its owner has asked for a whole GPU (rule: Kept)",
        "--mem-per-gpu=100": "(rule: Kept). Use --mem.",
        "--exclusive=user": "its --exclusive would not mean the same",
        "--gres-flags=enforce-binding": "its --gres-flags=enforce-binding would not mean the same",
        "--no-requeue": "(rule: Repeatable). Submit it with --requeue.",
    }
    for option, said in rules.items():
        assert said in explained(cluster, cluster.submit("true", "--hold", option, gres="gpu:1"))
    assert {cluster.ended(f"{sweep}_{task}") for task in range(1, 13)} == {"COMPLETED"}
    assert not leases(cluster) and "job " not in cluster.daemon_log()
    assert "30,000 MiB, which no slice holds" in explained(cluster, f"{sweep}_12")


@pytest.mark.accounting
def test_a_job_whose_bill_or_limit_would_change_stays_on_a_whole_gpu(start_cluster):
    paid = "PartitionName=paid Nodes=ALL TRESBillingWeights=CPU=1,GRES/gpu=70"
    defaults = "PartitionName=cores Nodes=ALL DefCpuPerGPU=4"
    cluster = start_cluster(pool=True, route=True, accounting=True, slurm_lines=(paid, defaults))
    cluster.run("sacctmgr", "-i", "modify", "qos", "normal", "set", "MaxTRESPerUser=gres/gpu=1")
    reasons = {
        "--partition=paid": "the partition paid bills for GPUs and not for slices",
        "--partition=cores": "its CPUs come with its GPU",
        "--partition=cores --cpus-per-task=2": "toward the limit on gres/gpu of QOS normal",
    }
    for options, said in reasons.items():
        assert said in explained(cluster, cluster.submit("true", "--hold", *options.split(), gres="gpu:1"))
