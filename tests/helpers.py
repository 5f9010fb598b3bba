import json
import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from slurm_miso.install.gpus.inventory import slurmd_release
from slurm_miso.nvidia import driver

ROOT = Path(__file__).parents[1]
SHARED = Path(os.environ.get("SLURM_MISO_SHARED", ROOT.parent / "shared"))
WRAPPERS = ROOT / "wrappers"
STEPPER = ROOT / "tests/programs/stepper.py"
MISO = [sys.executable, "-m", "slurm_miso"]
# `slurm_miso.job` runs in the user's Python. Name other releases in this variable to try them too.
PYTHONS = [sys.executable, *filter(None, os.environ.get("SLURM_MISO_TEST_PYTHONS", "").split(":"))]
OVER = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
WHOLE = "7g.40gb"
WAIT_S = float(os.environ.get("SLURM_MISO_TEST_WAIT_S", 90))


def wait_for(condition, limit_s=WAIT_S, every_s=0.1):
    deadline = time.monotonic() + limit_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {limit_s} s"
        time.sleep(every_s)
    return result


def typed_gres(*indexes):
    """The `mig` part of Gres on a node with several managed A100s."""
    return ",".join(f"mig:g{index}:{7 + (slurmd_release() < (23, 2))}" for index in indexes)


def text_of(path):
    return path.read_text() if path.exists() else ""


def miso(*arguments, **options):
    return subprocess.run([*MISO, *map(str, arguments)], capture_output=True, text=True, **options)


def stepper(name, *options):
    return shlex.join([sys.executable, str(STEPPER), name, *map(str, options)])


def gpu_user(mib, percent, seconds):
    return f"{sys.executable} -IS {ROOT}/tests/programs/gpu_user.py {mib} {percent} {seconds}"


def steps_of(directory, name):
    """What a stepper has done: (step, profile) for each step."""
    lines = text_of(directory / f"{name}.steps").split("\n")[:-1]
    return [(int(line.split()[0]), line.split()[1]) for line in lines]


def assert_each_step_ran_once(directory, name):
    numbers = [number for number, _ in steps_of(directory, name)]
    assert numbers and numbers == list(range(len(numbers)))


class Cluster:
    """A running sandbox, as a user at a shell in `directory` sees it."""

    def __init__(self, layout, directory):
        self.layout, self.directory, self.emulator = layout, directory, layout.emulator
        self.environment = layout.environment()

    def run(self, *command, check=True, user=None, **options):
        done = subprocess.run(
            list(map(str, command)),
            **{"env": self.environment, "cwd": self.directory, "capture_output": True, "text": True, **options},
            **({"user": user, "group": user, "extra_groups": []} if user else {}),
        )
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def spawn(self, *command, **options):
        return subprocess.Popen(list(map(str, command)), env=self.environment, cwd=self.directory, text=True, **options)

    def submit(self, script, *options, gres="mig", **keywords):
        request = [f"--gres={gres}"] if gres else []
        arguments = "sbatch", "--parsable", *request, *options
        return self.run(*arguments, input=f"#!/bin/bash\n{script}\n", **keywords).stdout.strip()

    def train(self, name, *options, gres="mig", stepping=()):
        return self.submit(f"slurm-miso run -- {stepper(name, *stepping)}", *options, gres=gres)

    def occupy(self, name, *options, gres="mig:3"):
        """A job with no wrapper, which runs until it is released."""
        return self.submit(f"touch {name}.began; until [ -e {name}.stop ]; do sleep 0.1; done", *options, gres=gres)

    def release(self, *names):
        for name in names:
            (self.directory / f"{name}.stop").touch()

    def has_begun(self, name):
        return (self.directory / f"{name}.began").exists()

    def field(self, job, name):
        listed = self.run("squeue", "-hr", "-t", "all", "-j", job, "-O", f"JobArrayID:|,{name}:").stdout
        return dict(line.split("|", 1) for line in listed.splitlines())[job]

    def ended(self, job, limit_s=WAIT_S):
        return wait_for(lambda: (state := self.field(job, "State")) in OVER and state, limit_s)

    def log(self, job):
        return text_of(self.directory / f"slurm-{job}.out")

    def daemon_log(self):
        return text_of(self.layout.logs / "daemon.out")

    def status(self, **options):
        return json.loads(self.run("slurm-miso", "status", "--json", **options).stdout)

    def job(self, job, **options):
        return next((it for it in self.status(**options)["jobs"] if it["job_id"] == job), {})

    def profile(self, name):
        """The size of the stepper's latest step."""
        return next((profile for _, profile in reversed(steps_of(self.directory, name))), None)

    def await_profile(self, name, holds):
        return wait_for(lambda: (profile := self.profile(name)) and holds(profile) and profile)

    def shrink_and_grow(self, name):
        self.await_profile(name, WHOLE.__eq__)
        self.occupy(f"{name}-neighbour")
        self.await_profile(name, WHOLE.__ne__)
        self.release(f"{name}-neighbour")
        self.await_profile(name, WHOLE.__eq__)

    def _in_driver_session(self, code, node):
        script = f"from {driver.__name__} import *\nwith session():\n {code}"
        return self.run("python", "-c", script, env=self.environment | {"SLURMD_NODENAME": node}).stdout.strip()

    def on_driver(self, code, node="n1"):
        """Runs Python with `gpu` set to the node's first GPU, as the emulated driver has it."""
        return self._in_driver_session(f"gpu = MigGpu(0); {code}", node)

    def assert_clean(self):
        """No node is drained, and no slice is left on any GPU."""
        slices = "[it for index in range(gpu_count()) if mig_mode(index)[0] for it in MigGpu(index).instances()]"
        wait_for(lambda: not any(gpu["slices"] for gpu in self.status()["gpus"]))
        for node, state in map(str.split, self.run("sinfo", "-hN", "-o", "%N %T").stdout.splitlines()):
            assert not re.search("drain|down|fail", state)
            assert self._in_driver_session(f"print({slices})", node) == "[]"
