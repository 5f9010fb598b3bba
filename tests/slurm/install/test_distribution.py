"""Installed outside the checkout, the package runs the main job."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from slurm_miso.sandbox.layout import Layout
from tests.helpers import ROOT, STEPPER, WHOLE, Cluster, assert_each_step_ran_once

pytestmark = pytest.mark.slurm


def wheel(directory):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    return next(directory.glob("*.whl"))


def git_url(_):
    if subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("this copy is not a git checkout")
    return f"git+file://{ROOT}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_main_job(open_directory, source):
    """The dependencies are borrowed from this environment, so that no registry is needed."""
    home = open_directory / "venv"
    venv.create(home)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    pip = home / "bin/python", "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"
    subprocess.run([*pip, "--ignore-installed", source(open_directory)], cwd=open_directory, check=True)

    outside = {"cwd": open_directory, "env": {"PATH": os.environ["PATH"]}, "text": True}
    script = "echo $SLURM_MISO_SANDBOX; python -c 'import slurm_miso; print(slurm_miso.__file__)'; read over"
    command = home / "bin/slurm-miso", "sandbox", "run", "--", "sh", "-c", script
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **outside) as sandbox:
        cluster = Cluster(Layout(Path(sandbox.stdout.readline().strip())), open_directory)
        assert sandbox.stdout.readline().startswith(str(packages))
        job = cluster.submit(f"slurm-miso run -- python {STEPPER} a")
        cluster.await_profile("a", WHOLE.__eq__)
        cluster.occupy("b")
        cluster.await_profile("a", WHOLE.__ne__)
        cluster.release("a", "b")
        assert cluster.ended(job) == "COMPLETED"
        assert_each_step_ran_once(open_directory, "a")
        sandbox.communicate("\n")
    assert sandbox.returncode == 0
