"""Measures each part of a recording. Nothing here changes a setting, and CUDA runs only in child processes."""

import contextlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

from slurm_miso.config import Config
from slurm_miso.node.watch.devices import Device, Devices
from slurm_miso.nvidia import driver, meters, whole_card
from slurm_miso.nvidia.call_times import timing_nvml_calls
from slurm_miso.nvidia.cuda_probe import ALLOCATION_MIB, cuda_process
from slurm_miso.spool.layout import Spool
from tests.corpus.comparison import run
from tests.gpu.recording import Card, Cost, Failure, Kernel, Readings, Resume, Training
from tests.helpers import wait_for
from tests.stage import Stage

PROGRAMS = Path(__file__).with_name("programs")
LACKS_OF_MEMORY = ("torch", "cublas", "cudnn", "cupy", "jax")
_NOT_AVAILABLE = 77  # the status with which lack_of_memory.py says that it cannot try
_FROM_NVIDIA_SMI = (
    *("product_name", "product_architecture", "minor_number", "persistence_mode", "accounting_mode"),
    *("fb_memory_usage/total", "mig_mode/current_mig", "gpu_virtualization_mode/virtualization_mode", "fabric/state"),
)
_TURNS, _SETTLE_S = 10, 15


class Watcher:
    """The watcher's own way to the driver, on a node whose GPUs we cut or on one that is only watched."""

    def __init__(self, gpu, directory, *, is_managed=False):
        config = Config("", node_dir=str(directory), pool={"n": [gpu.index]} if is_managed else {})
        self.driver_s = []
        self.devices = Devices(config, "n", contextlib.nullcontext, self.driver_s.append)
        self._device = Device(gpu.index, gpu.uuid, gpu.name, total_mib=0, supports_mig=True)

    def read(self):
        with self.devices.turn():
            return self.devices.read([self._device])[self._device]

    def close(self):
        self.devices.release()


def settled(read, is_settled):
    """The last value if it never settles, so that the recording shows it."""
    deadline = time.monotonic() + _SETTLE_S
    return wait_for(lambda: (it := read()) and (is_settled(it) or time.monotonic() > deadline) and it)


def succeeded(result):
    assert not result.error, result.error
    return result


def card(gpu, directory):
    with cuda_process(gpu.uuid, os.geteuid()) as process:
        cuda = succeeded(process.compute())
    with cuda_process("MIG-00000000-0000-0000-0000-000000000000", os.geteuid()) as process:
        unknown_slice_error = process.identify().error
    with driver.session():
        return Card(
            name=gpu.name,
            total_mib=driver.total_mib(gpu.uuid),
            minor=gpu.minor,
            is_persistent=driver.is_persistent(gpu.index),
            supports_mig=driver.supports_mig(gpu.index),
            has_gpm=meters.has_gpm(gpu.index),
            reset=driver.reset_of(gpu.index),
            whole=whole_card.read(gpu.index),
            multiprocessors=cuda.multiprocessors,
            cuda_total_mib=cuda.total_mib,
            unknown_slice_error=unknown_slice_error,
            nvidia_smi=_as_nvidia_smi_sees(gpu),
        )


def _as_nvidia_smi_sees(gpu):
    if is_emulated() or not shutil.which("nvidia-smi"):
        return {}
    described = ElementTree.fromstring(subprocess.check_output(["nvidia-smi", "-q", "-x", "-i", gpu.uuid]))
    return {name: described.findtext(f"gpu/{name}", "").strip() for name in _FROM_NVIDIA_SMI}


def is_emulated():
    return "emulated" in driver.version()


def readings(gpu, directory):
    with contextlib.closing(Watcher(gpu, directory)) as watcher:
        idle = settled(watcher.read, lambda it: not it.use)
        with cuda_process(gpu.uuid, os.geteuid()) as process:
            multiprocessors = succeeded(process.compute()).multiprocessors
            holding = watcher.read()
            succeeded(process.launch(32 * multiprocessors))  # several of the driver's sample periods, of up to 1 s
            settled(watcher.read, lambda it: it.use)
            busy = [watcher.read() for _ in range(_TURNS)]
            succeeded(process.wait())
        afterwards = settled(watcher.read, lambda it: not it.use and it.used_mib <= idle.used_mib)
    return Readings(idle, holding, busy, afterwards, _wrapper_peak_mib(gpu, directory, idle.used_mib))


def _wrapper_peak_mib(gpu, directory, idle_mib):
    with contextlib.closing(Stage(directory)) as stage:
        stage.environment["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        holds_memory = '(echo compute; sleep 600) | "$0" -m slurm_miso.nvidia.cuda_probe "$1"'
        stage.start("sh", "-c", holds_memory, sys.executable, os.geteuid())
        stage.report(lambda _: "total_mib" in stage.log or stage.process.poll() is not None)
        least_mib = driver.used_mib(gpu.uuid) or idle_mib + ALLOCATION_MIB
        return settled(stage.report, lambda it: (it.peak_mib or 0) >= least_mib).peak_mib


def costs(gpu, directory):
    with cuda_process(gpu.uuid, os.geteuid()) as process:
        succeeded(process.compute())  # the watcher reads only a GPU that a job has
        return {
            "only watched": _cost(Watcher(gpu, directory)),
            "managed": _cost(Watcher(gpu, directory, is_managed=True)),
        }


def _cost(watcher):
    cpu_s = []
    with contextlib.closing(watcher):
        for _ in range(_TURNS):
            began_s = time.process_time()
            watcher.read()
            cpu_s.append(time.process_time() - began_s)
        driver_s = statistics.median(watcher.driver_s)
        with timing_nvml_calls() as calls:  # in a turn of its own, because timing the calls slows them
            watcher.read()
    return Cost(round(statistics.median(cpu_s), 6), round(driver_s, 6), calls)


def kernels(gpu, directory):
    """The same arithmetic on a quarter of the multiprocessors, on all of them lightly, and on all of them in full."""
    found = []
    with contextlib.closing(Watcher(gpu, directory)) as watcher, cuda_process(gpu.uuid, os.geteuid()) as process:
        multiprocessors = succeeded(process.compute()).multiprocessors
        if not watcher.read().activity:
            return None
        for blocks in (8 * multiprocessors, multiprocessors, multiprocessors // 4):  # the first raises the clocks
            succeeded(process.launch(blocks))
            reading = watcher.read()
            found.append(Kernel(blocks, succeeded(process.wait()).kernel_s, reading))
    return found


def failures(gpu, directory):
    found = {}
    for library in LACKS_OF_MEMORY:
        command = [sys.executable, PROGRAMS / "lack_of_memory.py", library]
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu.uuid}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", timeout=90)
        if done.returncode != _NOT_AVAILABLE:
            found[library] = Failure(done.returncode, done.stderr[-8000:])
    return found or None


def resume(gpu, directory):
    def train(name, dropout=0.0, save_at=()):
        arguments = PROGRAMS / "train.py", "cpu" if is_emulated() else "cuda", dropout
        outcome = run(directory / name, *arguments, save_at=save_at, CUDA_VISIBLE_DEVICES=gpu.uuid)
        report = Spool(directory / name / "spool").read_report(os.getuid(), "7")
        return Training(
            result=outcome.result,
            resumes=outcome.resumes,
            pinned_because=outcome.pinned_because,
            peak_bytes=max(map(int, re.findall(r"PEAK (\d+)", outcome.log))),
            reported_mib=report.peak_mib,
            is_exact=report.peak_is_exact,
        )

    return Resume(train("undisturbed"), train("resized", save_at=(2, 3)), train("dropout", dropout=0.1))
