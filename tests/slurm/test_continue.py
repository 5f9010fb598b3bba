"""A wrapped job outlasts its time limit and a crash. Slurm's limits are whole minutes, so jobs run side by side."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from tests.helpers import OVER, ROOT, assert_each_step_ran_once, stepper, steps_of, text_of, wait_for

pytestmark = pytest.mark.slurm
PROGRAMS = ROOT / "tests/programs/long"
STEPS = 200
AFTERWARDS = "echo $? >> after"
STARTS_SLOWLY_AT_FIRST = 'import os, time; time.sleep(0 if os.getenv("SLURM_RESTART_COUNT") else 600)'
STUCK_AT_FIRST = f"""
from slurm_miso import job
import time
for item in job.items(range(9)):
    print(item, file=open("rows", "a"))
    time.sleep(0.3)
    if item == 7:
        {STARTS_SLOWLY_AT_FIRST}
"""
DISK_FILLS_AT_FIRST = """
from slurm_miso import job
import os, resource, time
for item in job.items(range(900)):
    ballast = os.urandom(99999)
    if item == 150 and not os.getenv("SLURM_RESTART_COUNT"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (9999, -1))
    time.sleep(0 if os.getenv("SLURM_RESTART_COUNT") else 0.1)
"""
NEVER_SAVES = "from slurm_miso import job; import time\nfor item in job.items([1, 2]): time.sleep(600)"


class Job:
    """One of `PROGRAMS`, or another command, in a folder of its own."""

    def __init__(self, cluster, name, line, *options, gres=None, step_s=0.0):
        self.cluster, self.folder = cluster, cluster.directory / name
        shutil.copytree(PROGRAMS, self.folder, ignore=shutil.ignore_patterns("__pycache__"))
        environment = cluster.environment | {"STEP_S": str(step_s), "HF_HUB_OFFLINE": "1"}
        environment["PYTHONDONTWRITEBYTECODE"] = "1"
        script = f"{line}\n{AFTERWARDS}"
        self.id = cluster.submit(script, "-o", "log", *options, gres=gres, cwd=self.folder, env=environment)

    @property
    def log(self):
        return text_of(self.folder / "log")

    @property
    def after(self):
        return text_of(self.folder / "after")

    @property
    def restarts(self):
        return int(self.cluster.field(self.id, "RestartCnt"))

    def kill_without_warning(self):
        """No process of the job gets to run another line, as when its node is lost."""
        marks = {"SLURM_JOB_ID": self.id, "SLURM_CONF": self.cluster.environment["SLURM_CONF"]}
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if marks.items() <= process.environ().items() and process.name() != "slurmstepd":
                    process.send_signal(signal.SIGSTOP)
                    found.append(process)
        script, *others = sorted(found, key=psutil.Process.create_time)
        for process in others:
            process.kill()
        # A script that is dead already would fail the job. This one dies of the SIGCONT with which a requeue begins.
        script.terminate()
        self.cluster.run("scontrol", "requeue", self.id)


def states_of(cluster):
    """Slurm holds a requeued job back for two minutes. It fails one that restarts in the second of its kill."""
    listed = cluster.run("squeue", "-hr", "-t", "all", "-O", "JobArrayID:|,State:|,Reason:|,RestartCnt:").stdout
    rows = [line.split("|") for line in listed.splitlines()]
    hurried = vars(cluster).setdefault("hurried", set())
    for job, state, reason, restarts in rows:
        if state == "PENDING" and reason == "BeginTime" and (job, restarts) not in hurried:
            hurried.add((job, restarts))
            cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+3", check=False)
    return {job: state for job, state, *_ in rows}


def await_all(cluster, holds=lambda states: set(states.values()) <= OVER, limit_s=300):
    return wait_for(lambda: holds(states := states_of(cluster)) and states, limit_s, every_s=1)


def results(log):
    return re.findall("RESULT.*", log)


def undisturbed(folder, program):
    shutil.copytree(PROGRAMS, folder, ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1", "HF_HUB_OFFLINE": "1"}
    return results(subprocess.check_output([sys.executable, program], cwd=folder, env=environment, text=True))


@pytest.mark.frameworks
@pytest.mark.timeout(1800)
def test_four_kinds_of_program_outlast_three_time_limits_and_a_kill(start_cluster):
    from tests.corpus.comparison import files_in

    def files(folder):
        shutil.rmtree(folder / f".slurm-miso-{os.getuid()}", ignore_errors=True)
        return {name: it for name, it in files_in(folder).items() if name != "after"}

    pytest.importorskip("torch")
    limit_min, cluster = 2, start_cluster(gpus=2, pool=True, dedicated=1)
    requests = {"with_lightning": "gpu:1", "with_trainer": "mig:7", "by_hand": None, "work_list": None}
    jobs, step_s = {}, 3 * 60 * limit_min / STEPS
    for name, gres in requests.items():
        line = f"slurm-miso run --continue 9 -- python {name}.py"
        jobs[name] = job = Job(cluster, name, line, f"--time={limit_min}", gres=gres, step_s=step_s)
        cluster.submit(f"cat {name}/after >> {name}.dependant", f"--dependency=afterok:{job.id}", gres=None)
    unkilled = set(jobs.values())

    def kill_each_in_its_second_period(states):
        for job in list(unkilled):
            used = cluster.field(job.id, "TimeUsed")
            if states[job.id] == "RUNNING" and "resumed at batch" in job.log and used.startswith("1:"):
                job.kill_without_warning()
                unkilled.remove(job)
        return all(states[job.id] in OVER for job in jobs.values())

    states = await_all(cluster, kill_each_in_its_second_period, 1500)
    for name, job in jobs.items():
        print(name, job.restarts, *re.findall("slurm-miso: .*", job.log), sep="\n")
    assert not unkilled and {states[job.id] for job in jobs.values()} == {"COMPLETED"}
    await_all(cluster)
    assert {name: text_of(cluster.directory / f"{name}.dependant") for name in jobs} == dict.fromkeys(jobs, "0\n")
    for name, job in jobs.items():
        plain = cluster.directory / f"{name}-undisturbed"
        assert results(job.log) == undisturbed(plain, f"{name}.py")
        assert files(job.folder) == files(plain)
        assert job.restarts == job.log.count("is requeued for period") + 1 > 3


@pytest.mark.timeout(600)
def test_what_happens_at_the_limit_on_a_site_without_slurm_miso(start_cluster):
    """Each job has one minute."""
    cluster = start_cluster(plain=True, daemon=False)
    work, endless = "python work_list.py", stepper("own", "--flat")

    def start(name, line, *options, step_s=0.33):
        return Job(cluster, name, line, "--time=1", *options, step_s=step_s)

    continued = start("continued", f"srun slurm-miso run --continue 5 {work}")
    first_lines = "name=$(slurm-miso once mktemp XXXX)\nslurm-miso run --stage a sh -c 'echo >> a'\necho named $name"
    by_default = start("by_default", f"{first_lines}\nslurm-miso run {work}", step_s=1)
    own_save = start("own_save", f"slurm-miso run {endless}")
    once_more = start("once_more", f"slurm-miso run --continue 1 {endless}", "--array=3")
    refused = start("refused", f"slurm-miso run --continue 5 {endless}", "--no-requeue")
    unsafe = start("unsafe", f"rm -f x\nslurm-miso run --continue 5 {endless}")
    failing = start("failing", f"slurm-miso run --continue 5 {stepper('own', '--needs-mib=x')}\nexit 1")
    extended = start("extended", f"slurm-miso run {endless}")
    stuck = start("stuck", f"slurm-miso run --continue 5 python -c '{STUCK_AT_FIRST}'")
    stages = "slurm-miso run --stage a sh -c 'echo >> a'\nslurm-miso run --stage b --continue 1"
    late = start("late", f"{stages} python -c '{STARTS_SLOWLY_AT_FIRST}'")
    full = start("full", f"slurm-miso run --continue 5 python -c '{DISK_FILLS_AT_FIRST}'")
    hung = start("hung", f"srun slurm-miso run --continue 5 python -c '{NEVER_SAVES}' | cat")
    cancelled = start("cancelled", f"slurm-miso run --continue 5 {endless}")

    wait_for(lambda: "At its time limit it saves and is requeued, up to 5 more times" in cancelled.log)
    cluster.run("scancel", cancelled.id)
    await_all(cluster, lambda _: "waits for Slurm to end the job" in extended.log)
    cluster.run("scontrol", "update", f"JobId={extended.id}", "TimeLimit=10")
    await_all(cluster, lambda _: "Slurm has given the job more time" in extended.log)
    (extended.folder / "own.stop").touch()
    states = await_all(cluster)
    for job in (continued, by_default, own_save, once_more, refused, unsafe, extended, stuck, late):
        print(job.folder.name, *re.findall("slurm-miso: .*", job.log), sep="\n")

    expected = undisturbed(cluster.directory / "undisturbed", "work_list.py")
    assert (states[continued.id], continued.after, results(continued.log)) == ("COMPLETED", "0\n", expected)
    assert continued.log.count("is requeued for period") == continued.restarts > 0
    assert cluster.field(continued.id, "BatchFlag") == "1"  # MaxBatchRequeue counts that
    assert (states[extended.id], extended.restarts, extended.after) == ("COMPLETED", 0, "0\n")
    for job in (stuck, late, full):
        assert (states[job.id], job.restarts, job.after) == ("COMPLETED", 1, "0\n")
    assert text_of(stuck.folder / "rows").split() == list(map(str, range(9))) and text_of(late.folder / "a") == "\n"
    assert "a save has failed" in full.log and "no way to save" not in continued.log + once_more.log
    assert (states[hung.id], hung.restarts) == ("TIMEOUT", 0) and "no new checkpoint to go on from" in hung.log
    assert "in the pipe that it prints to twice" in hung.log and "twice" not in continued.log
    assert (states[failing.id], failing.restarts) == ("FAILED", 0)
    assert (states[cancelled.id], cancelled.restarts) == ("CANCELLED", 0)
    for job in (by_default, own_save, refused, unsafe):
        assert (states[job.id], job.restarts, job.after) == ("TIMEOUT", 0, "")
    assert "will not be continued: it has --no-requeue" in refused.log
    assert "runs `rm`" in unsafe.log and "saved at" not in unsafe.log
    task = f"{once_more.id}_3"
    assert (states[task], cluster.field(task, "RestartCnt"), once_more.after) == ("TIMEOUT", "1", "")
    assert once_more.log.count("own from step") == 2 and "it has had the 1 further period" in once_more.log

    def go_on(job, program, before=""):
        (export,) = re.findall("export SLURM_MISO_RUN_ID=.*", job.log)
        return cluster.submit(f"{export}\n{before}\nslurm-miso run {program}", gres=None, cwd=job.folder)

    saved = len(steps_of(own_save.folder, "own"))
    (own_save.folder / "own.stop").touch()
    new_jobs = go_on(by_default, work, first_lines), go_on(own_save, endless)
    assert [cluster.ended(it) for it in new_jobs] == ["COMPLETED"] * 2
    assert re.search("named .+", by_default.log)[0] in text_of(by_default.folder / f"slurm-{new_jobs[0]}.out")
    assert text_of(by_default.folder / "a") == "\n"
    assert text_of(by_default.folder / "done.csv") == text_of(cluster.directory / "undisturbed/done.csv")
    assert len(steps_of(own_save.folder, "own")) == saved + 1
    for job in (own_save, once_more, extended):
        assert_each_step_ran_once(job.folder, "own")


def test_a_job_that_a_wrapped_program_submits_has_a_wrapper_and_checkpoints_of_its_own(start_cluster):
    cluster = start_cluster(plain=True, daemon=False)
    (cluster.directory / "show.py").write_text("from slurm_miso import job; print(job.checkpoint_dir())")
    submit = "sbatch --wait --wrap 'python show.py; slurm-miso run python show.py'"
    assert cluster.ended(cluster.submit(f"slurm-miso run -- {submit}", gres=None)) == "COMPLETED"
    assert re.findall(r"checkpoints/(.*)", cluster.log(2)) == ["2", "2"] and "cannot reach" not in cluster.log(2)


@pytest.mark.timeout(600)
def test_a_site_that_caps_continuing_and_does_not_requeue_by_default(start_cluster):
    cluster = start_cluster(settings={"max_continue": 1}, slurm_lines=("JobRequeue=0",))
    line = f"slurm-miso run --continue 5 {stepper('own', '--flat')}"
    jobs = [Job(cluster, "plain", line, "--time=1"), Job(cluster, "slice", line, "--time=1", gres="mig:1")]
    stuck = "python -c 'import time; from slurm_miso import job; job.begin(0); job.advance(0)\n"
    stuck += "while not job.save_requested(): time.sleep(0.1)\njob.save_and_exit()'"
    idle = Job(cluster, "idle", f"slurm-miso run --continue 5 {stuck}", "--time=1")
    states = await_all(cluster)
    for job in (*jobs, idle):
        print(job.folder.name, *re.findall("slurm-miso: .*", job.log), sep="\n")
    for job in jobs:
        assert (states[job.id], job.restarts, job.after) == ("TIMEOUT", 1, "")
        assert "which is the site's cap" in job.log and job.log.count("own from step") == 2
        assert_each_step_ran_once(job.folder, "own")
    assert "requeued for period 2 of at most 2" in cluster.run("slurm-miso", "explain", jobs[1].id).stdout
    assert (states[idle.id], idle.restarts) == ("TIMEOUT", 0) and "it has made no progress" in idle.log
