"""The state of the random number generators that all of a program shares."""

from __future__ import annotations

import random
import sys
from typing import Any

from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch, uses_cuda


def current() -> dict[str, Any]:
    numpy = sys.modules.get("numpy.random")
    return {
        "python": random.getstate(),
        "torch": torch.get_rng_state() if IS_INSTALLED else None,
        "cuda": torch.cuda.get_rng_state() if uses_cuda() else None,
        "numpy": numpy and numpy.get_state(),
    }


def restore(state: dict[str, Any], loader: Any = None) -> None:
    random.setstate(state["python"])
    if state["torch"] is not None:
        torch.set_rng_state(state["torch"])
    if state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"])
    if state["numpy"]:
        import numpy

        numpy.random.set_state(state["numpy"])
    if loader is not None and state.get("loader") is not None:  # only checkpoints of format 1 have this
        loader.generator.set_state(state["loader"])
