"""The Hugging Face Trainer. `slurm-miso run` needs no change to the program. Where its start-up hook cannot load, as in
a container, replace `trainer.train()` with `train(trainer)`.
"""

from __future__ import annotations

from typing import Any

from slurm_miso.job._resume import automatic, startup
from slurm_miso.job._resume.trainer_train import resizable_train

startup.observe()


def train(trainer: Any, **options: Any) -> Any:
    """A `resume_from_checkpoint` among the options holds until the job has a checkpoint of its own."""
    with automatic.suspended():
        return resizable_train(trainer, trainer.train, options)
