import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from slurm_miso.errors import MisoError
from slurm_miso.sandbox import control, layout
from tests.helpers import MISO, Cluster, miso, wait_for

pytestmark = pytest.mark.slurm
RUN_A_JOB = "sbatch --gres=mig --wrap 'touch began; sleep 600' >&2; until [ -e began ]; do sleep 0.1; done"


def processes_of(directory):
    mark = f"{directory}/slurm.conf"
    return [it for it in psutil.process_iter(["environ"]) if (it.info["environ"] or {}).get("SLURM_CONF") == mark]


def test_run_returns_the_status_and_leaves_nothing_behind(tmp_path):
    script = f"""{RUN_A_JOB}
        python -c 'import pynvml as n; n.nvmlInit(); print(n.nvmlDeviceGetCount())'
        echo $SLURM_MISO_SANDBOX; exit 7"""
    done = miso("sandbox", "run", "--gpus", 2, "--gpu-model", "a30", "--", "sh", "-c", script, cwd=tmp_path)
    count, directory = done.stdout.split()
    assert (done.returncode, count) == (7, "2")
    assert "emulated A30" in done.stderr
    assert not Path(directory).exists() and not processes_of(directory)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "a crash"])
def test_it_cleans_up_after(tmp_path, number):
    command = [*MISO, "sandbox", "run", "sh", "-c", f"{RUN_A_JOB}; echo $SLURM_MISO_SANDBOX; exec sleep 600"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True) as owner:
        directory = Path(owner.stdout.readline().strip())
        assert len(processes_of(directory)) >= 5
        os.killpg(owner.pid, number)
    assert wait_for(lambda: not directory.exists() and not processes_of(directory))


def test_up_and_down(tmp_path):
    slurm_miso = " ".join(MISO)
    script = f"""eval "$({slurm_miso} sandbox up)"; trap "slurm-miso sandbox down" EXIT
        echo $SLURM_MISO_SANDBOX; srun --gres=mig:7 printenv SLURM_MISO_PROFILE"""
    directory, profile = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    ).stdout.split()
    assert profile == "7g.40gb"
    assert not Path(directory).exists() and not processes_of(directory)


@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
def test_an_ordinary_user_can_run_one(open_directory):
    as_user = {"user": 1, "group": 1, "extra_groups": [], "cwd": open_directory, "env": {"PATH": "/usr/bin:/bin"}}
    if subprocess.run(["sh", "-c", f"{sys.executable} -c 'import slurm_miso'"], **as_user).returncode:
        pytest.skip("other users cannot read this checkout or its Python")
    done = miso("sandbox", "run", "srun", "--gres=mig:2g.10gb", "printenv", "SLURM_MISO_PROFILE", **as_user)
    assert done.stdout == "2g.10gb\n", done.stderr


def test_a_missing_package_is_named_with_its_command(monkeypatch):
    monkeypatch.setattr(layout.shutil, "which", lambda *_, **__: None)
    with pytest.raises(MisoError, match=r"needs munged, from the package munge\..*apt-get install .*munge"):
        layout.program("munged")


def test_a_bad_setting_is_named():
    done = miso("sandbox", "run", "--set", "max_restart=3", "true")
    assert done.returncode == 1
    assert "Did you mean 'max_restarts'" in done.stderr and "Traceback" not in done.stderr


def test_a_daemon_that_was_started_by_hand_ends_with_its_sandbox(open_directory):
    with control.running(layout.Shape(daemon=False)) as sandbox:
        daemon = Cluster(sandbox, open_directory).spawn("slurm-miso", "daemon")
        wait_for((sandbox.directory / "spool/board.json").exists)
    try:
        assert daemon.wait(10) == -signal.SIGKILL
    finally:
        daemon.kill()
