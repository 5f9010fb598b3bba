"""The lines that close a job's log."""

import math
import shlex
from collections.abc import Sequence

from slurm_miso.model.geometry import MIB_PER_GB
from slurm_miso.model.messages import memory_needed_mib
from slurm_miso.wrapper.journal import Stint
from slurm_miso.wrapper.protocol import Exit


def receipt(stints: Sequence[Stint], ending: Exit | None, run_id: str) -> list[str]:
    sizes = "; ".join(map(_describe, stints))
    slice_s = sum(stint.seconds * _compute(stint.profile) for stint in stints)
    lines = [f"{sizes}. In all, {_duration(slice_s)} of one compute slice.", _advice(stints, ending)]
    if ending is Exit.SAVED:
        lines.append(how_to_continue(run_id))
    return [f"receipt: {line}" for line in lines]


def how_to_continue(run_id: str) -> str:
    export = f"export SLURM_MISO_RUN_ID={shlex.quote(run_id)}"
    return f"if the job is not requeued, a new job continues from its checkpoint if its script begins with: {export}"


def _advice(stints: Sequence[Stint], ending: Exit | None) -> str:
    if ending is Exit.OUT_OF_MEMORY:
        return f"it needs more GPU memory than {stints[-1].profile} has."
    peaks = [(memory_needed_mib(it.peak_mib, it.peak_is_exact), it.peak_mib) for it in stints if it.peak_mib]
    if not peaks:
        return "no use of GPU memory was seen. If the program uses none, --gres=mig:1 lets it start on any slice."
    needed_mib, peak_mib = max(peaks)
    ask = f"--gres=mig:{math.ceil(min(needed_mib / MIB_PER_GB, _largest_gb(stints)))}gb"
    return f"peak GPU memory {peak_mib:,} MiB. Next time, {ask} requests the smallest slice that fits."


def _largest_gb(stints: Sequence[Stint]) -> float:
    """The margin must not make the advice larger than a slice that was enough, or than any that exists."""
    return max(stint.memory_mib for stint in stints) // MIB_PER_GB or math.inf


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
