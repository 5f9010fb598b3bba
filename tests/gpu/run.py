"""Runs every check that needs a real GPU but no change of its settings, and writes a recording of what it saw.

Run it with a Python that has PyTorch. It needs no Slurm, no root and no installation, and only the standard library.
Other libraries that are missing go into a temporary directory: from build/gpu-wheels, if `make gpu-wheels` has made
that, and otherwise from the package index. Further arguments are pytest's.
"""

import argparse
import ctypes
import importlib.metadata
import json
import os
import re
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / "build/gpu-wheels"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = [*PROJECT["dependencies"], "hypothesis", "pytest", "pytest-timeout", "tensorboard"]
EMULATE = """
import json, pathlib, sys
from slurm_miso.sandbox.emulator import Emulator
emulator = Emulator(pathlib.Path(sys.argv[1]))
emulator.create({"n1": ["H100-80GB"]})
emulator.set_mig_mode("n1", 0, current=False, pending=False)
print(json.dumps(emulator.environment_with_cuda() | {"CUDA_VISIBLE_DEVICES": "0", "SLURMD_NODENAME": "n1"}))
"""


def why_there_is_no_gpu():
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "NVIDIA's driver is not installed"
    if status := nvml.nvmlInitWithFlags(0):
        return f"NVIDIA's driver answers with error {status}"
    count = ctypes.c_uint()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return "" if count.value else "NVIDIA's driver lists none"


def is_installed(requirement):
    name, least = re.fullmatch(r"([\w-]+)(?:>=([\d.]+))?", requirement).groups("")
    try:
        return numbers_in(importlib.metadata.version(name)) >= numbers_in(least)
    except importlib.metadata.PackageNotFoundError:
        return False


def numbers_in(version):
    return [int(number) for number in re.findall(r"\d+", version)]


def make_python(directory):
    """One that has the checkout and this Python's libraries. PYTHONPATH would not do: we start children with -I."""
    venv.create(directory, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    if missing := [it for it in REQUIREMENTS if not is_installed(it)]:
        source = ["--no-index", f"--find-links={WHEELS}"] if WHEELS.is_dir() else ["--retries=1"]
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *source]
        if subprocess.run([*install, f"--target={packages}", *missing]).returncode:
            sys.exit(f"Cannot install {', '.join(missing)}. Without a network, bring what `make gpu-wheels` makes.")
    inherited = [*site.getsitepackages(), *filter(None, [site.ENABLE_USER_SITE and site.getusersitepackages()])]
    lines = [str(ROOT), *(f"import site; site.addsitedir({path!r})" for path in inherited)]
    (packages / "checkout.pth").write_text("\n".join(lines) + "\n")
    metadata = packages / f"slurm_miso-{PROJECT['version']}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: slurm-miso\nVersion: {PROJECT['version']}\n")
    return directory / "bin/python"


def download_wheels(python_version):
    """numpy is left out: it is large, and a machine with PyTorch has it."""
    wanted = [it for it in PROJECT["dependencies"] if not it.startswith("numpy")]
    platforms = [f"--platform={tag}_x86_64" for tag in ("manylinux_2_28", "manylinux_2_17", "manylinux2014")]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:", f"--dest={WHEELS}"]
    sys.exit(subprocess.run([*download, f"--python-version={python_version}", *platforms, *wanted]).returncode)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--emulated", action="store_true", help="rehearse on the emulated driver, with PyTorch on a CPU"
    )
    parser.add_argument("--wheels-for", metavar="PYTHON_VERSION", help="only download what another machine may lack")
    options, for_pytest = parser.parse_known_args()
    if options.wheels_for:
        download_wheels(options.wheels_for)
    if not options.emulated and (why := why_there_is_no_gpu()):
        sys.exit(f"This machine has no GPU: {why}. Nothing was tested.")
    if not is_installed("torch"):
        sys.exit(f"{sys.executable} has no PyTorch. Name a Python that has it: make test-gpu GPU_PYTHON=PATH")
    with tempfile.TemporaryDirectory(prefix="miso-gpu-") as directory:
        python = make_python(Path(directory, "venv"))
        # Other plugins that this Python happens to have must not change the tests.
        environment = os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        if options.emulated:
            environment |= json.loads(subprocess.check_output([python, "-c", EMULATE, Path(directory, "gpus")]))
        pytest = [python, "-m", "pytest", "-p", "pytest_timeout", "-p", "no:cacheprovider", "-m", "gpu", "-v", "-s"]
        arguments = ["--tb=short", "--durations=0", "tests/gpu/test_real_gpu.py", *for_pytest]
        sys.exit(subprocess.run([*pytest, *arguments], env=environment, cwd=ROOT).returncode)


if __name__ == "__main__":
    main()
