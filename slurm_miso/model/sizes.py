"""Converts a request such as `mig:20gb` to a floor, the smallest slice that satisfies it."""

import math
import re
from functools import lru_cache

from slurm_miso.model.geometry import MIB_PER_GB, GpuModel
from slurm_miso.model.snapshot import Floor


@lru_cache(maxsize=1024)
def floor_of(request: str, models: frozenset[GpuModel]) -> Floor:
    if request.isdecimal():
        return Floor(compute=int(request))
    if size := re.fullmatch(r"(\d+)(%|gb?)", request):
        number = int(size[1])
        return Floor(memory_share=number / 100) if size[2] == "%" else Floor(math.ceil(number * MIB_PER_GB))
    if name := re.fullmatch(r"(\d+)g\.(\d+)gb", request):
        # A profile's name rounds its memory up, so the real figure is taken from the profile.
        named = [profile.memory_mib for model in models for profile in model.profiles if profile.name == request]
        return Floor(min(named, default=math.ceil(int(name[2]) * MIB_PER_GB)), int(name[1]))
    return Floor()
