"""Published GPU geometries, for the simulator and the emulated driver. A real node asks its own driver."""

import json
import math
import re
from functools import cache
from typing import Any

from msgspec.structs import replace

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
# Cards that are not listed, and the listed family that has their chip.
_SAME_CHIP = {"A800": "A100", "H800": "H100", "H20": "GH200", "GB200": "B200", "B300": "B200", "GB300": "B200"}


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


def family_of(product: str) -> list[GpuModel]:
    """The listed models that have the card's chip. Empty for a card that we do not know."""
    words = {_SAME_CHIP.get(word, word) for word in re.split(r"[ -]", product.upper())}
    family = [gpu_model(name) for name in listings() if name.upper().partition("-")[0] in words]
    if "RTX" in words and "6000" not in words:  # the smaller RTX PRO cards have two slices
        return [_half_of(model) for model in family]
    return family


def likely_model(product: str, memory_mib: int) -> GpuModel:
    """The profiles to expect of a card with this much memory in all. With MIG off, the driver lists none."""
    candidates = family_of(product) or [it for it in map(gpu_model, listings()) if it.whole.compute == 7]
    nearest = min(candidates, key=lambda model: abs(model.whole.memory_mib - memory_mib))
    nearest_mib = 1024 * int(nearest.whole.name.partition(".")[2].removesuffix("gb"))
    if nearest.whole.memory_mib <= memory_mib <= nearest_mib:
        return GpuModel(product, nearest.profiles, is_estimate=not family_of(product))
    profiles = []
    for profile in nearest.profiles:
        # NVIDIA names a profile by its share of the card's GiB, which are first rounded up.
        gb = math.floor(math.ceil(memory_mib / 1024) * profile.slots / nearest.whole.slots + 0.5)
        scaled_mib = profile.memory_mib * memory_mib // nearest_mib
        profiles.append(replace(profile, name=f"{profile.compute}g.{gb}gb", memory_mib=scaled_mib))
    return GpuModel(product, tuple(profiles), is_estimate=True)


def _half_of(model: GpuModel) -> GpuModel:
    profiles = (
        replace(it, starts=it.starts[: it.max_count // 2], max_count=it.max_count // 2) for it in model.profiles[:-1]
    )
    return GpuModel(model.name, tuple(profiles))


def lacks_mig(gpu_type: str) -> bool:
    """Whether a site's name for a type of GPU, such as `tesla_v100`, is that of a card without MIG."""
    return bool(_WITHOUT_MIG.search(gpu_type))
