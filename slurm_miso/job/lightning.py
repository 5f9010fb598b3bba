"""Lightning. `slurm-miso run` needs no change to the program. Where its start-up hook cannot load, as in a container,
replace `trainer.fit(model, loader)` with `fit(trainer, model, loader)`.
"""

from __future__ import annotations

from typing import Any

from slurm_miso.job._resume import automatic, startup
from slurm_miso.job._resume.lightning_fit import resizable_fit

startup.observe()


def fit(trainer: Any, *arguments: Any, **options: Any) -> None:
    """Takes the arguments of `trainer.fit`. A `ckpt_path` among them says where the job's first run starts."""
    with automatic.suspended(), resizable_fit(trainer):
        trainer.fit(*arguments, **options)
