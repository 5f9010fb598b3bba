"""The lines that close a job's log."""

import math
from collections.abc import Sequence

from slurm_miso.model.geometry import MIB_PER_GB
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.runner.journal import Stint


def receipt(stints: Sequence[Stint]) -> list[str]:
    sizes = "; ".join(map(_describe, stints))
    slice_s = sum(stint.seconds * _compute(stint.profile) for stint in stints)
    lines = [f"receipt: {sizes}. In all, {_duration(slice_s)} of one compute slice."]
    peaks = [(memory_needed_mib(it.peak_mib, it.peak_is_exact), it.peak_mib) for it in stints if it.peak_mib]
    if peaks:
        needed_mib, peak_mib = max(peaks)
        ask = f"--gres=mig:{math.ceil(needed_mib / MIB_PER_GB)}gb"
        lines.append(
            f"receipt: peak GPU memory {peak_mib:,} MiB. Next time, {ask} lets it start on the least it needs."
        )
    else:
        lines.append("receipt: no use of GPU memory was seen. Next time, --gres=mig:1 lets it start on any slice.")
    return lines


def _describe(stint: Stint) -> str:
    speed = f" at {stint.rate:.3g} batches/s" if stint.rate and stint.rate < 999 else ""
    speed = speed or (f" at {stint.rate:,.0f} batches/s" if stint.rate else "")
    return f"{_duration(stint.seconds)} on {stint.profile}{speed}"


def _compute(profile: str) -> int:
    count = profile.partition("g")[0]
    return int(count) if count.isdecimal() else 0


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )
