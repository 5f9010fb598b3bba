"""Batch scripts in the shapes that sites' guides teach, each resized on real Slurm and compared with a plain job."""

import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.corpus.batch_scripts import SCRIPTS, make_project, make_tools, results_in
from tests.helpers import OVER, text_of, wait_for

NAMES = sorted(path.stem for path in SCRIPTS.glob("*.sh"))
# For each script that is pinned as it stands: what its log says, and the change that this asks for.
PINNED = {
    "clears_its_output": ("line 2 .* runs `rm`.*put `slurm-miso once --` before it", "rm", "slurm-miso once -- rm"),
    "folder_by_the_clock": ("line 2 .*put `slurm-miso once --` before `date`", "date", "slurm-miso once -- date"),
    "line_of_a_table": ("line 3 .*put `slurm-miso once --` before `sed`", "sed", "slurm-miso once -- sed"),
    "tee_to_a_file": ("line 2 .*use `tee -a`", "tee", "tee -a"),
    "cleans_up_on_exit": (
        "line 4 .* sets a trap.* on the script's last lines",
        r"(?s)trap '(.*)' EXIT\n(.*)",
        r"\2\1\n",
    ),
    "skips_finished_work": (
        "line 2 .* tests a file.*keep its first answer",
        r"\[.*\]",
        r"[ $(slurm-miso once -- sh -c '\g<0>; echo $?') = 0 ]",
    ),
    "stages_data_locally": (r"line 2 .* uses \$SLURM_TMPDIR.*--rerunnable", "run --", "run --rerunnable --"),
}
JOBS_AT_ONCE = 4


class Job:
    def __init__(self, cluster, name, script, *, is_disturbed):
        self.cluster, self.directory = cluster, make_project(cluster.directory / name)
        self.held, scratch = cluster.directory / f"{name}.held", cluster.directory / f"{name}.scratch"
        scratch.mkdir()
        variables = {"HOME": str(self.directory), "HELD": str(self.held), "SLURM_TMPDIR": str(scratch)}
        variables["PATH"] = variables["SITE_PATH"] = f"{cluster.directory / 'tools'}:{cluster.environment['PATH']}"
        if is_disturbed:
            variables["HOLD_AT"] = str(random.Random(name).randrange(19))
        options = (
            "--parsable",
            "--job-name=train",
            "--output=slurm-job.out",
            *(["--gres=mig:1"] if is_disturbed else []),
        )
        environment = cluster.environment | variables
        self.number = cluster.run("sbatch", *options, input=script, cwd=self.directory, env=environment).stdout.strip()
        task = re.search(r"--array=(\d+)", script)
        self.id = f"{self.number}_{task[1]}" if task else self.number

    @property
    def log(self):
        return text_of(self.directory / "slurm-job.out") + text_of(self.directory / "logs/job.log")

    def is_held(self):
        """Waits until the program is held, or the job has ended."""
        wait_for(lambda: self.held.exists() or self.cluster.field(self.id, "State") in OVER)
        return self.held.exists()

    def resize_wherever_it_is_held(self):
        resizes = 0
        while self.is_held():
            held_at = self.held.stat().st_mtime_ns
            resizes += 1
            self._resize(until_run=resizes)
            assert self.held.stat().st_mtime_ns == held_at
            self.held.unlink()
        return resizes

    def _resize(self, until_run):
        """The planner may move the job of its own accord, which serves as well."""

        def has_restarted():
            return int(self.cluster.field(self.id, "RestartCnt")) >= until_run

        wait_for(lambda: "will not be resized" in self.log or has_restarted() or self._accepts_another_size())
        assert "will not be resized" not in self.log, self.log
        wait_for(has_restarted)

    def _accepts_another_size(self):
        profile = self.cluster.job(self.id).get("profile")
        if not profile:
            return False
        size = "2g" if profile.startswith("1g") else "1g"
        return not self.cluster.run("slurm-miso", "resize", self.id, size, check=False).returncode

    def results(self):
        assert self.cluster.ended(self.id) == "COMPLETED", self.log
        return {re.sub(rf"\b{self.number}\b", "JOB", path): text for path, text in results_in(self.directory).items()}


def try_script(cluster, name):
    script = (SCRIPTS / f"{name}.sh").read_text()
    undisturbed = Job(cluster, f"{name}-plain", script, is_disturbed=False).results()
    assert any(text and re.search("(?m)^19", text) for text in undisturbed.values())
    if name in PINNED:
        reason, old, new = PINNED[name]
        pinned = Job(cluster, f"{name}-pinned", script, is_disturbed=True)
        assert pinned.is_held()
        wait_for(lambda: re.search(reason, cluster.run("slurm-miso", "explain", pinned.id).stdout))
        assert re.search(f"the job will not be resized: {reason}", pinned.log)
        pinned.held.unlink()
        assert pinned.results() == undisturbed
        script = re.sub(old, new, script, count=1)
    resized = Job(cluster, name, script, is_disturbed=True)
    assert resized.resize_wherever_it_is_held() == 1 + ("--stage" in script)
    assert resized.results() == undisturbed


def test_two_thirds_of_the_scripts_are_resized_as_they_stand():
    assert len(NAMES) >= 15 and set(PINNED) <= set(NAMES) and len(PINNED) <= len(NAMES) / 3


@pytest.mark.slurm
@pytest.mark.parametrize("names", [NAMES[0::2], NAMES[1::2]], ids=["odd", "even"])
def test_p13_a_script_ends_with_an_undisturbed_jobs_files(start_cluster, names):
    cluster = start_cluster(gpus=JOBS_AT_ONCE)
    make_tools(cluster.directory / "tools")
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        trials = {name: pool.submit(try_script, cluster, name) for name in names}
    for name, trial in trials.items():
        if trial.exception():
            print(*(f"--- {log}\n{log.read_text()}" for log in cluster.directory.glob(f"{name}*/slurm-job.out")))
        trial.result()


@pytest.mark.slurm
def test_p13_a_folder_that_an_earlier_step_has_moved_is_not_made_again(cluster):
    script = "#!/bin/bash\nmkdir -p out\nslurm-miso once -- mv out first\nslurm-miso run -- python train.py rows.txt"
    job = Job(cluster, "job", script, is_disturbed=True)
    wait_for(lambda: "line 2 of the batch script would make a folder again" in job.log)
