"""What can be checked on a real GPU without changing any of its settings. These skip on a machine that has none."""

import os
import re
import subprocess
import sys
import time

import pytest

from slurm_miso.install.doctor.work_rate import TOLERANCE
from slurm_miso.nvidia import driver, meters
from slurm_miso.nvidia.call_times import timing_nvml_calls
from slurm_miso.nvidia.cuda_probe import ALLOCATION_MIB, CudaResult, cuda_process
from slurm_miso.wrapper.program.output import ran_out_of_memory
from tests.corpus.comparison import run
from tests.helpers import wait_for

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch", reason="needs the libraries that `make test-frameworks` installs")
if not torch.cuda.is_available():
    pytest.skip("needs an NVIDIA GPU", allow_module_level=True)

HOLDS_2_GIB = """
import os, time, torch
{}
held = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
for _ in {}:
    time.sleep(0.1)
"""


def test_the_driver_describes_the_gpu_as_nvidia_smi_does():
    query = ["nvidia-smi", "-q", "-i", "0"]
    described = subprocess.check_output(query, text=True)
    assert re.search(rf"Driver Version\s+: {re.escape(driver.version())}", described)
    with driver.session():
        assert re.search(rf"Minor Number\s+: {driver.minor_of(0)}\n", described)
        assert driver.is_persistent(0) == bool(re.search(r"Persistence Mode\s+: Enabled", described))
        if re.search(r"MIG Mode\s+Current\s+: Enabled", described):
            assert driver.MigGpu(0).model.whole.memory_mib > 0
        else:
            with pytest.raises(driver.DriverError, match=r"MIG off|does not support MIG"):
                driver.MigGpu(0)


@pytest.mark.parametrize(
    ("imports", "loop", "is_exact"),
    [("from slurm_miso import job", "job.steps(range(9999))", True), ("", "range(9999)", False)],
)
def test_the_wrapper_reports_the_peak_memory_of_a_cuda_program(stage, imports, loop, is_exact):
    stage.environment["CUDA_VISIBLE_DEVICES"] = "0"
    stage.start(sys.executable, "-c", HOLDS_2_GIB.format(imports, loop))
    report = stage.report(lambda it: it.peak_mib >= 2048 and it.peak_is_exact == is_exact)
    assert report.peak_mib < 2048 + 1500  # the rest is the CUDA context


@pytest.mark.parametrize(
    ("module", "code"),
    [
        ("torch", "torch.empty(1 << 40, device='cuda')"),
        ("cupy", "cupy.empty(1 << 40)"),
        ("jax", "jax.numpy.ones(1 << 38).block_until_ready()"),
    ],
)
def test_a_real_out_of_memory_error_is_recognised(module, code):
    pytest.importorskip(module)
    failed = subprocess.run([sys.executable, "-c", f"import {module}; {code}"], capture_output=True, text=True)
    assert failed.returncode and ran_out_of_memory(failed.stderr), failed.stderr


def test_the_watchers_readings_follow_a_cuda_program():
    with driver.session():
        if driver.mig_mode(0)[0]:
            pytest.skip("needs a GPU that is not in MIG mode")
        uuid = driver.whole_gpu(0).uuid
        with meters.meters_of(0) as found:
            assert found[uuid].product_name() == torch.cuda.get_device_name(0)
        assert driver.total_mib(uuid) >= torch.cuda.get_device_properties(0).total_memory >> 20
        idle = meters.read(0, uuid)
    busy = "held = torch.ones(2 << 30, dtype=torch.uint8, device='cuda')\nwhile True: held.add_(1)"
    with subprocess.Popen([sys.executable, "-c", f"import torch\n{busy}"]) as program:
        try:
            with driver.session():
                reading = wait_for(lambda: (it := meters.read(0, uuid)).use > 0.9 and it)
                kept_s = _cpu_s_of_each(lambda: meters.read(0, uuid))
            own_session_s = _cpu_s_of_each(driver.session()(lambda: meters.read(0, uuid)))
        finally:
            program.kill()
    assert 2048 <= reading.used_mib - idle.used_mib < 2048 + 1500  # the rest is the CUDA context
    print(f"CPU time of a reading: {kept_s * 1000:.2f} ms, and {own_session_s * 1000:.2f} ms in a session of its own")


def test_the_rate_of_work_follows_a_kernels_speed():
    with driver.session():
        if driver.mig_mode(0)[0] or not meters.has_gpm(0):
            pytest.skip("needs a GPU that has GPM and is not in MIG mode")
        uuid, ratios = driver.whole_gpu(0).uuid, []
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
        for blocks in (multiprocessors // 4, multiprocessors, 8 * multiprocessors):
            with cuda_process(uuid, os.geteuid()) as process:
                assert not process.launch(blocks).error
                activity = meters.read(0, uuid).activity
                ratios.append(max(activity.pipes) / (blocks / process.wait().kernel_s))
    assert 0 < max(ratios) <= TOLERANCE * min(ratios)


def _cpu_s_of_each(call, times=20):
    began_s = time.process_time()
    for _ in range(times):
        call()
    return (time.process_time() - began_s) / times


def test_the_acceptance_tests_cuda_program_runs_as_another_user():
    with timing_nvml_calls() as calls:
        idle_mib = driver.used_mib("0")
    with cuda_process("0", os.geteuid() or 65534) as process:
        assert (
            process.compute()
            == process.compute()
            == CudaResult(devices=1, total_mib=torch.cuda.mem_get_info()[1] >> 20)
        )
        assert driver.used_mib("0") >= idle_mib + ALLOCATION_MIB
    with cuda_process("MIG-00000000-0000-0000-0000-000000000000", os.geteuid()) as process:
        assert process.compute().error.startswith("cuInit")
    assert calls["nvmlDeviceGetMemoryInfo"].count == 1


ON_THE_GPU = """
import sys, torch
from slurm_miso.job.torch import epochs
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(16))).cuda()
recurrent = torch.nn.LSTM(2, 2, 2, dropout=float(sys.argv[1])).cuda()
optimizer, order = torch.optim.AdamW(model.parameters()), torch.arange(5000, device="cuda")
for epoch, loader in epochs(2, range(3), model, optimizer):
    for batch in loader:
        start = torch.cuda.Event(enable_timing=True)
        optimizer.zero_grad()
        model(torch.randn(2, 2048, device="cuda")).square().mean().backward()
        optimizer.step()
        order.data.copy_(order.roll(1))  # which changes neither its version nor its sum
        print("PEAK", max(torch.cuda.max_memory_allocated(), peak_before_reset), flush=True)
devices = {name: it.device.type for name, it in optimizer.state[model[0].weight].items()}
print("RESULT", sum(it.double().sum().item() for it in model.parameters()), order[0].item(), devices)
"""
# The adapter resets the allocator's peak after a resume, and the test must see what it was.
NOTING_THE_PEAK = """
import builtins, torch
builtins.peak_before_reset, reset = 0, torch.cuda.reset_peak_memory_stats
def note_and_reset():
    builtins.peak_before_reset = torch.cuda.max_memory_allocated()
    reset()
torch.cuda.reset_peak_memory_stats = note_and_reset
"""


def test_a_resume_on_the_gpu_is_exact_and_needs_no_more_memory_than_training(tmp_path):
    (tmp_path / "train.py").write_text(NOTING_THE_PEAK + ON_THE_GPU)
    undisturbed = run(tmp_path / "undisturbed", tmp_path / "train.py", "0")
    resized = run(tmp_path / "resized", tmp_path / "train.py", "0", save_at=(2, 3))
    assert (resized.pinned_because, resized.resumes, resized.result) == ("", 2, undisturbed.result)
    peaks = [max(map(int, re.findall(r"PEAK (\d+)", it.log))) for it in (resized, undisturbed)]
    assert peaks[0] <= 1.15 * peaks[1]


def test_dropout_in_cudnn_pins_the_job(tmp_path):
    (tmp_path / "train.py").write_text(NOTING_THE_PEAK + ON_THE_GPU)
    assert "`recurrent` has dropout in cuDNN" in run(tmp_path / "run", tmp_path / "train.py", "0.1").pinned_because
