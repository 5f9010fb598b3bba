"""The deb and the RPM, unpacked by their own tools into a folder. The test cluster installs the deb for real."""

import os
import subprocess

import pytest

from tests.helpers import ROOT

pytestmark = [pytest.mark.packages, pytest.mark.timeout(900)]


def output_of(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def build(kind, directory):
    variables = {"OUT": str(directory), "PYTHON": "/usr/bin/python3", "REQUIREMENTS": ".", "RELEASE": "7"}
    output_of(ROOT / "packaging/build.sh", kind, env=os.environ | variables)
    return next(directory.glob(f"slurm-miso?*-7.slurm2*.{kind}"))


def assert_a_node_needs_no_compiler(root, home, plugin):
    prefix = root.with_name("node")
    options = f"--prefix={prefix}", "--role=node", "--pool=elsewhere:0"
    output_of(root / home / "bin/python", "-I", "-m", "slurm_miso", "install", *options)
    assert (prefix / "etc/slurm-miso/hooks/spank_slurm_miso.so").readlink() == root / plugin
    assert "slurm_spank_job_prolog" in output_of("nm", "-D", root / plugin)
    assert not list(root.rglob("pip"))
    assert subprocess.run(["grep", "-rqF", "-e", "/BUILDROOT/", "-e", str(ROOT), root]).returncode == 1


def test_the_deb(tmp_path):
    package, root = build("deb", tmp_path), tmp_path / "root"
    assert output_of("dpkg-deb", "--field", package, "Depends").startswith("python3.")
    output_of("dpkg-deb", "--extract", package, root)
    plugin = f"usr/lib/{output_of('gcc', '-print-multiarch').strip()}/slurm/spank_slurm_miso.so"
    assert_a_node_needs_no_compiler(root, "usr/lib/slurm-miso", plugin)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can install into another root")
def test_the_rpm(tmp_path):
    package, root = build("rpm", tmp_path), tmp_path / "root"
    assert "digests OK" in output_of("rpm", "--checksig", package)
    provided = output_of("rpm", "--query", "--package", "--provides", package).splitlines()
    assert all(name.startswith("slurm-miso") for name in provided)
    output_of("rpm", f"--root={root}", "--install", "--nodeps", package)
    assert output_of("rpm", f"--root={root}", "--verify", "--nodeps", "slurm-miso") == ""
    assert_a_node_needs_no_compiler(root, "usr/lib64/slurm-miso", "usr/lib64/slurm/spank_slurm_miso.so")
