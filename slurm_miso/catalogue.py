"""Published GPU geometries, for the simulator and the emulated driver. A real node asks its own driver."""

import json
import re
from functools import cache
from typing import Any

from slurm_miso import assets
from slurm_miso.errors import unknown_choice
from slurm_miso.model.geometry import GpuModel, Profile

DEFAULT_MODEL = "A100-40GB"
_WITHOUT_MIG = re.compile(
    r"[pv]100|k[248]0|gtx|titan|rtx(?!.?pro)"
    r"|(?<![a-z])(t4|l4|l40s?|a10g?|a16|a40|a[456]000|mi\d+)(?!\d)"
    r"|(?<![a-z0-9])(p40?|a2)(?![a-z0-9])",  # but not `p4d`, which has A100s
    re.IGNORECASE,
)


@cache
def listings() -> dict[str, Any]:
    """Each model's entry in `data/mig-geometry.json`."""
    models: dict[str, Any] = json.loads((assets.DATA / "mig-geometry.json").read_bytes())["models"]
    return models


def gpu_model(typed: str) -> GpuModel:
    name = next((name for name in listings() if name.lower() == typed.lower()), None)
    if name is None:
        raise unknown_choice("GPU model", typed, listings())
    profiles = (
        Profile(
            name=row["name"],
            compute=row["compute_slices"],
            memory_mib=row["memory_mib"],
            sms=row["sm_count"],
            slots=row["placement_size"],
            starts=tuple(row["placement_starts"]),
            max_count=row["max_instances"],
        )
        for row in listings()[name]["profiles"]
        if row["kind"] == "base"
    )
    return GpuModel(name, tuple(profiles))


def likely_model(product: str, memory_mib: int) -> GpuModel:
    """The listed model of the same family with the nearest memory. With MIG off, the driver lists no profile."""
    words = set(re.split(r"[ -]", product.upper()))
    family = [name for name in listings() if name.upper().partition("-")[0] in words]
    nearest = min(map(gpu_model, family or listings()), key=lambda model: abs(model.whole.memory_mib - memory_mib))
    return GpuModel(product, nearest.profiles)


def lacks_mig(gpu_type: str) -> bool:
    """Whether a site's name for a type of GPU, such as `tesla_v100`, is that of a card without MIG."""
    return bool(_WITHOUT_MIG.search(gpu_type))
