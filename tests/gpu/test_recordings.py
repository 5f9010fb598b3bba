"""Replays what `make test-gpu` has recorded. Each recording says whether it was made on a GPU or on the emulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.gpu import checks
from tests.gpu.recording import EMULATOR, HARDWARE, Failure, Recording

HERE = Path(__file__).parent
RECORDINGS = {path.stem: Recording.read(path) for path in sorted(HERE.glob("recordings/*.json"))}
EMULATED = HERE / "recordings/h100-80gb-emulated.json"


@pytest.mark.parametrize(
    ("name", "part"), [(name, part) for name, it in RECORDINGS.items() for part in checks.PARTS if getattr(it, part)]
)
def test_todays_code_agrees_with_a_recording(name, part):
    checks.PARTS[part](RECORDINGS[name])


@pytest.mark.parametrize("name", RECORDINGS)
def test_no_recording_of_the_emulator_passes_for_one_of_a_gpu(name):
    is_emulated = "emulated" in RECORDINGS[name].versions["driver"]
    assert (RECORDINGS[name].made_on, "emulated" in name) == (EMULATOR if is_emulated else HARDWARE, is_emulated)


@pytest.mark.parametrize(
    ("part", "spoil"),
    [
        ("card", lambda it: replace(it, cuda_total_mib=it.cuda_total_mib // 2)),
        ("readings", lambda it: replace(it, busy=[replace(one, engine=None) for one in it.busy])),
        ("readings", lambda it: replace(it, holding=replace(it.holding, used_mib=2000))),
        ("costs", lambda it: {node: replace(cost, driver_s=1.0) for node, cost in it.items()}),
        ("kernels", lambda it: [replace(kernel, reading=it[0].reading) for kernel in it]),
        ("failures", lambda _: {"torch": Failure(1, "RuntimeError: words that we do not know")}),
        ("resume", lambda it: replace(it, resized=replace(it.resized, result=["RESULT 0"]))),
    ],
)
def test_a_gpu_that_breaks_an_assumption_fails_its_check(part, spoil):
    recording = Recording.read(EMULATED)
    setattr(recording, part, spoil(getattr(recording, part)))
    with pytest.raises(AssertionError):
        checks.PARTS[part](recording)


def test_a_machine_without_a_gpu_is_told_so(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # which cannot be loaded, even where the real one could
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-I", "-S", HERE / "run.py"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 1 and done.stderr.startswith("This machine has no GPU")


@pytest.mark.frameworks
def test_a_rehearsal_on_the_emulator_writes_a_recording_that_says_so(tmp_path):
    pytest.importorskip("torch", reason="needs the libraries that `make test-frameworks` installs")
    subprocess.run([sys.executable, HERE / "run.py", "--emulated"], env=os.environ | {"OUT": str(tmp_path)}, check=True)
    recording = Recording.read(tmp_path / EMULATED.name)
    assert recording.made_on == EMULATOR and recording.resume.resized.resumes == 2
