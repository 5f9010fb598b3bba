"""What the wrapper makes of a program's output and counts."""

import ast
import re
import sys

import pytest

from slurm_miso.wrapper.program.meter import Meter
from slurm_miso.wrapper.program.output import ran_out_of_memory, read_progress
from tests.helpers import ROOT

TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 9\n'
TORCH = f"{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


@pytest.mark.parametrize(
    ("errors", "expected"),
    [
        (TORCH, True),
        (f'{TRACEBACK}RuntimeError: NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":844', True),
        (f"{TRACEBACK}jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying", True),
        (f"{TRACEBACK}tensorflow.python.framework.errors_impl.ResourceExhaustedError: OOM when allocating", True),
        (f"{TORCH}{TRACEBACK}torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n", True),
        ("fatal: cudaErrorMemoryAllocation\n", True),
        (f"{TRACEBACK}RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED\n", True),
        (f"{TRACEBACK}RuntimeError: Triton Error [CUDA]: out of memory\n", True),
        (f"{TRACEBACK}InternalError: Failed copying input tensor: Dst tensor is not initialized.\n", True),
        (f"{TRACEBACK}cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 4,096 bytes\n", True),
        ("ncclUnhandledCudaError: Cuda failure 2 'out of memory'\n", True),
        ("java.lang.OutOfMemoryError: Java heap space\n", False),
        (f"{TORCH}halving the batch\n{TRACEBACK}KeyError: 'label'\n", False),
        ("warning: CUDA out of memory, retrying\n" + "step\n" * 50 + "Segmentation fault\n", False),
        (f"{TRACEBACK}ValueError: invalid literal for int() with base 10: 'MIG-4f1c'\n", False),
        (f"{TRACEBACK}grpc.RpcError: status = StatusCode.RESOURCE_EXHAUSTED, quota exceeded\n", False),
        (f"{TRACEBACK}MemoryError\n", False),
        ("WARNING: CUDA out of memory; halving the batch\nloss is NaN, giving up\n", False),
        ("", False),
    ],
)
def test_lack_of_gpu_memory_is_told_from_other_crashes(errors, expected):
    assert ran_out_of_memory(errors) is expected


@pytest.mark.parametrize(
    ("pattern", "line", "expected"),
    [
        (r"(\d+)/(\d+) \[", " 45%|####5     | 450/1000 [00:09<00:11]", (450, 1000)),
        (r"step ([\d,]+)", "step 12,500 loss 0.1", (12500, None)),
        (r"step (\S+)", "step nan", None),
        (r"step (\d+)", "step " + "9" * 40, None),
    ],
)
def test_progress(pattern, line, expected):
    assert read_progress(re.compile(pattern), line) == expected


def test_f9_warm_up_and_pauses_are_not_taken_for_a_slow_slice():
    meter, now_s = Meter(), 0.0
    meter.add(now_s, 0)
    for batch in range(1, 101):
        now_s += 40.0 if batch == 1 else 15.0 if batch % 25 == 0 else 0.1
        meter.add(now_s, batch)
    assert meter.rate() == pytest.approx((10.0, 9.5))


def test_a_bar_that_starts_again_each_epoch_keeps_its_rate():
    meter = Meter()
    for tick in range(50):
        meter.add(tick * 0.5, tick % 10)
    assert meter.rate()[0] == pytest.approx(2.0)


def test_job_needs_only_the_standard_library_of_python_3_8():
    for path in (ROOT / "slurm_miso/job").rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))
    files = [ROOT / "slurm_miso/job/__init__.py", *(ROOT / "slurm_miso/job").glob("_[a-z]*.py")]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    imported = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported = {name.partition(".")[0] for name in imported if not re.match(r"slurm_miso(\.job|$)", name)}
    assert imported <= sys.stdlib_module_names
