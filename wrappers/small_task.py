"""One task of a sweep, which knows nothing of slices: `small_task.py SECONDS [MIB]`.

In the sandbox it stands for a small training: it holds that much of the emulated GPU, and keeps 5% of the card busy.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

seconds, mib = float(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 2000
nvml, device, visible = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), os.environ["CUDA_VISIBLE_DEVICES"]
nvml.nvmlInitWithFlags(0)
if visible.isdecimal():
    nvml.nvmlDeviceGetHandleByIndex_v2(int(visible), ctypes.byref(device))
else:
    nvml.nvmlDeviceGetHandleByUUID(visible.encode(), ctypes.byref(device))
uuid = ctypes.create_string_buffer(96)
nvml.nvmlDeviceGetUUID(device, uuid, len(uuid))

percent = round(5 / float(os.environ.get("SLURM_MISO_SM_SHARE", 1)))  # of the multiprocessors that it has
usage = Path(os.environ["EMULATED_NVML"], os.environ["SLURMD_NODENAME"], "used", uuid.value.decode())
usage.write_text(f"{mib} {percent}")
time.sleep(seconds)
usage.unlink()
print(os.environ.get("SLURM_MISO_PROFILE", "a whole GPU"))
