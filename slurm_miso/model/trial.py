"""The result of one `slurm-miso calibrate` run on one slice size."""

from msgspec import Struct


class Trial(Struct, frozen=True):
    profile: str
    step_s: float | None = None  # None if the program ran out of memory, or failed as `problem` describes
    first_step_s: float | None = None
    peak_mib: int | None = None
    problem: str = ""
