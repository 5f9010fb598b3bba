"""MPS profiling, history and calibration, on real Slurm."""

import csv
import json
import os
import re
import shlex

import psutil
import pytest

from tests.helpers import WHOLE, assert_each_step_ran_once, stepper, steps_of, wait_for

pytestmark = pytest.mark.slurm
needs_root = pytest.mark.skipif(os.geteuid(), reason="only root's sandbox runs other users' jobs")
NOBODY = 65534


def mps_processes(cluster):
    logs = ((it.info["environ"] or {}).get("CUDA_MPS_LOG_DIRECTORY", "") for it in psutil.process_iter(["environ"]))
    return sum(log.startswith(str(cluster.layout.directory)) for log in logs)


def story(cluster, job):
    return cluster.run("slurm-miso", "explain", job).stdout


def is_sharing(cluster, count):
    slices = cluster.status()["gpus"][0]["slices"]
    return any(len(found["sharers"]) == count - 1 for found in slices)


def test_a_profiling_phase_runs_each_cap_and_each_step_once(start_cluster):
    cluster = start_cluster(settings={"policy": "miso"})
    jobs = cluster.train("steep", gres="mig:1"), cluster.train("flat", gres="mig:1", stepping=["--flat"])
    wait_for(lambda: is_sharing(cluster, 2) and mps_processes(cluster) == 2)
    wait_for(lambda: all(re.search("Resumed on .*MPS profile", story(cluster, job)) for job in jobs), 180)
    predicted = [int(re.search(r"predicts .* (\d+)% on 3g", story(cluster, job))[1]) for job in jobs]
    assert predicted[0] < 70 < predicted[1]
    assert re.findall(r"Resumed on .*MPS at (\d+)%", story(cluster, jobs[0])) == ["100", "50", "14"]
    assert cluster.job(jobs[0])["profile"] == "4g.20gb"
    assert not mps_processes(cluster)
    cluster.release("steep", "flat")
    assert [cluster.ended(job) for job in jobs] == ["COMPLETED"] * 2
    for name in ("steep", "flat"):
        assert_each_step_ran_once(cluster.directory, name)
    cluster.assert_clean()


def test_a_cancel_or_a_fault_during_the_phase_harms_no_other_job(start_cluster):
    cluster = start_cluster(settings={"policy": "miso", "measure_s": 600, "horizon_s": 600})
    kept, cancelled, faulted = (cluster.train(name, gres="mig:1") for name in ("kept", "cancelled", "faulted"))
    wait_for(lambda: is_sharing(cluster, 3))
    (cluster.directory / "faulted.fault").touch()
    cluster.run("scancel", cancelled)
    wait_for(lambda: "cut short" in story(cluster, kept) and "slice of its own" in story(cluster, faulted))
    wait_for(lambda: not mps_processes(cluster))
    cluster.release("kept", "faulted")
    assert [cluster.ended(job) for job in (kept, cancelled, faulted)] == ["COMPLETED", "CANCELLED", "COMPLETED"]
    assert_each_step_ran_once(cluster.directory, "kept")
    cluster.assert_clean()


@needs_root
def test_the_mps_policy_packs_one_user_and_never_two(start_cluster):
    cluster = start_cluster(settings={"policy": "mps"})
    script = "env >NAME.env; echo get_server_list | $SLURM_MISO_MPS_CONTROL >NAME.began"
    script += "; until [ -e NAME.stop ]; do sleep 0.1; done"
    own = [cluster.submit(script.replace("NAME", name), gres="mig:1", user=NOBODY) for name in "ab"]
    wait_for(lambda: is_sharing(cluster, 2))
    other = cluster.submit(script.replace("NAME", "c"), gres="mig:1")
    wait_for(lambda: "no slice is free" in cluster.job(other)["reason"])
    servers = wait_for(
        lambda: (
            all(map(cluster.has_begun, "ab")) and {(cluster.directory / f"{n}.began").read_text() for n in "ab"} - {""}
        )
    )
    assert [psutil.Process(int(pid)).uids().real for pid in servers] == [NOBODY]
    assert "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE=33\n" in (cluster.directory / "a.env").read_text()
    cluster.release("a")
    cluster.ended(own[0])
    assert psutil.pid_exists(int(*servers)) and not cluster.has_begun("c")
    cluster.release("b", "c")
    assert [cluster.ended(job) for job in (*own, other)] == ["COMPLETED"] * 3
    cluster.assert_clean()
    assert not mps_processes(cluster)


def test_a_sweep_that_gains_nothing_from_size_settles_on_small_slices(cluster):
    script = f"slurm-miso run -- {stepper('NAME', '--flat', '--steps', 150, '--step-s', 0.04)}"
    array = cluster.submit(script.replace("NAME", "task$SLURM_ARRAY_TASK_ID"), "--array=0-29", gres="mig:1")
    tasks = [f"{array}_{task}" for task in range(30)]
    assert {cluster.ended(task, 200) for task in reversed(tasks)} == {"COMPLETED"}
    restarts = sum(int(cluster.field(task, "RestartCnt")) for task in tasks)
    sizes = [steps_of(cluster.directory, f"task{task}")[0][1] for task in range(30)]
    print(restarts, sizes)
    assert restarts <= 5 and sizes.count("1g.5gb") >= 25
    for task in range(30):
        assert_each_step_ran_once(cluster.directory, f"task{task}")


@needs_root
def test_a_like_job_starts_at_the_size_that_history_calls_for_until_it_is_forgotten(cluster):
    def history(*options, **keywords):
        return json.loads(cluster.run("slurm-miso", "history", "--json", *options, **keywords).stdout)

    def first_size():
        (cluster.directory / "a.steps").unlink(missing_ok=True)
        program = stepper("a", "--flat", "--step-s", 0.2, "--peak-mib", 2000)
        job = cluster.submit(f"slurm-miso run -- {program}", "-J", "mine", user=NOBODY)
        wait_for(lambda: cluster.profile("a"))
        return job, steps_of(cluster.directory, "a")[0][1]

    job, size = first_size()
    assert size == WHOLE
    wait_for(lambda: [it for it in history(user=NOBODY) if it["rates"]])
    cluster.run("slurm-miso", "resize", job, "3g")
    wait_for(lambda: len(history(user=NOBODY)[0]["rates"]) == 2)
    cluster.release("a")
    wait_for(lambda: any(use["proved_mib"] for use in history(user=NOBODY)[0]["footprints"].values()))
    (cluster.directory / "a.stop").unlink()
    job, _ = first_size()
    cluster.run("slurm-miso", "resize", job, "1g")  # which it may have, now that the command has completed
    wait_for(lambda: any(rate["profile"] == "1g.5gb" for rate in history(user=NOBODY)[0]["rates"]))
    cluster.run("scancel", job)
    cluster.assert_clean()
    assert history() == [] and history(user=1234) == []
    assert cluster.run(
        "cat", cluster.layout.directory / f"spool/users/{NOBODY}/history.json", user=1234, check=False
    ).returncode

    job, size = first_size()
    assert size == "1g.5gb"
    cluster.run("scancel", job)
    cluster.assert_clean()
    assert history("--forget", "mine", user=NOBODY) == []
    assert first_size()[1] == WHOLE


def test_calibrate_measures_each_size_that_fits_and_the_simulator_reads_the_result(cluster):
    program = shlex.split(stepper("c", "--needs-mib", 9000, "--step-s", 0.05))
    said = cluster.run("slurm-miso", "calibrate", "--plot", "curve.png", "--", *program).stdout
    assert re.search(r"1g.5gb +out of memory", said) and f"--gres=mig:{WHOLE}" in said
    assert not (cluster.directory / "c.steps").exists()  # the program writes it at each step
    (row,) = csv.DictReader((cluster.directory / "profiles.csv").open())
    assert row["step_s_1g"] == "" and float(row["step_s_2g"]) > 2 * float(row["step_s_7g"]) >= 0.09
    assert (cluster.directory / "curve.png").read_bytes().startswith(b"\x89PNG")
    (cluster.directory / "t.csv").write_text("job_id,submit_s,duration_s,workload\n1,0,100,stepper\n")
    options = "--trace", "t.csv", "--gpus", 1, "--profiles", "profiles.csv", "--prior", "profiles.csv", "--json"
    assert json.loads(cluster.run("slurm-miso", "simulate", *options).stdout)["jobs"] == 1
    failed = cluster.run("slurm-miso", "calibrate", "--", "sh", "-c", "echo no data >&2; exit 3", check=False)
    assert failed.returncode == 1 and "status 3" in failed.stderr and "no data" in failed.stderr
    cluster.assert_clean()
