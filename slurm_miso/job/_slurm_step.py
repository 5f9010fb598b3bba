"""Tells a process under `srun` from one that the batch script has started itself."""

from __future__ import annotations

from typing import Mapping

_FIRST_SPECIAL_STEP = 0xFFFFFFF0


def is_in_step(environment: Mapping[str, str]) -> bool:
    """Slurm 26.05 gives the batch script a step id too, which is -5."""
    step = environment.get("SLURM_STEP_ID", "")
    return step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP
