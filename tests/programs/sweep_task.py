"""One task of a sweep, on the emulated driver: sweep_task.py NAME [LARGE_TASK HOW].

It writes its result to NAME.TASK, and notes each run in NAME.TASK.runs. The large task wants 30,000 MiB. Where
it cannot have that, it `dies`, `halves` its batch in silence, or `falls-back` to the usual batch with a message.
"""

import ctypes
import os
import select
import sys
import time
from pathlib import Path

IN_ACCESS = 1
READINGS, PATIENCE_S = 3, 20  # a record needs two samples, and the watcher also reads a device as it finds it


def await_samples(path):
    """It works until the watcher has seen it, however busy the machine is. The driver reads this file for a sample."""
    libc = ctypes.CDLL(None)
    events = libc.inotify_init()
    assert libc.inotify_add_watch(events, bytes(path), IN_ACCESS) >= 0
    for _ in range(READINGS):
        if select.select([events], [], [], PATIENCE_S)[0]:
            time.sleep(0.25)  # one sample takes several reads
            os.read(events, 1 << 16)


name, large_task, how = (*sys.argv[1:], "", "")[:3]
task = os.environ.get("SLURM_ARRAY_TASK_ID", "0")
nvml, device, visible = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), os.environ["CUDA_VISIBLE_DEVICES"]
assert nvml.nvmlInitWithFlags(0) == 0
if visible.isdecimal():
    assert nvml.nvmlDeviceGetHandleByIndex_v2(int(visible), ctypes.byref(device)) == 0
else:
    assert nvml.nvmlDeviceGetHandleByUUID(visible.encode(), ctypes.byref(device)) == 0
uuid, memory = ctypes.create_string_buffer(96), (ctypes.c_uint64 * 3)()
assert nvml.nvmlDeviceGetUUID(device, uuid, 96) == nvml.nvmlDeviceGetMemoryInfo(device, memory) == 0
with Path(f"{name}.{task}.runs").open("a") as runs:
    print("whole" if visible.isdecimal() else "slice", file=runs)

mib = 30000 if task == large_task else 1500
while mib > memory[0] >> 20:
    if how == "dies":
        raise RuntimeError("words that no pattern knows")
    if how == "falls-back":
        print("CUDA out of memory, so the usual batch is used")
    mib = mib // 2 if how == "halves" else 1500

usage = Path(os.environ["EMULATED_NVML"], os.environ["SLURMD_NODENAME"], "used", uuid.value.decode())
usage.write_text(f"{mib} 5")
if not os.environ.get("IS_UNWATCHED"):
    await_samples(usage)
usage.unlink()
Path(f"{name}.{task}").write_text(f"trained with {mib} MiB\n")
print(f"task {task} has finished")
