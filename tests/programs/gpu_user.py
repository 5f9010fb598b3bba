"""An ordinary GPU program, on the emulated driver: gpu_user.py MIB PERCENT SECONDS [ENGINE].

It knows nothing of slices. It holds the memory and keeps the GPU that busy, or fails as PyTorch would.
"""

import ctypes
import os
import sys
import time
from pathlib import Path

mib, percent, seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
visible = os.environ["CUDA_VISIBLE_DEVICES"]
assert nvml.nvmlInitWithFlags(0) == 0
if visible.isdecimal():
    assert nvml.nvmlDeviceGetHandleByIndex_v2(int(visible), ctypes.byref(device)) == 0
else:
    assert nvml.nvmlDeviceGetHandleByUUID(visible.encode(), ctypes.byref(device)) == 0
uuid, memory = ctypes.create_string_buffer(96), (ctypes.c_uint64 * 3)()
assert nvml.nvmlDeviceGetUUID(device, uuid, 96) == nvml.nvmlDeviceGetMemoryInfo(device, memory) == 0
total_mib = memory[0] >> 20
if mib > total_mib:
    sys.exit(f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {mib} MiB of {total_mib} MiB")

usage = Path(os.environ["EMULATED_NVML"], os.environ["SLURMD_NODENAME"], "used", uuid.value.decode())
usage.write_text(" ".join([str(mib), str(percent), *sys.argv[4:]]))
time.sleep(seconds)
usage.unlink()
print(f"finished on {total_mib} MiB")
