"""What one run of `slurm-miso calibrate` finds on one size."""

from msgspec import Struct


class Trial(Struct, frozen=True):
    profile: str
    step_s: float | None = None  # None if it ran out of memory, or `problem` says why
    first_step_s: float | None = None
    peak_mib: int | None = None
    problem: str = ""
