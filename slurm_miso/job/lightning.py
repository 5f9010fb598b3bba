"""Lightning. Replace `trainer.fit(model, loader)` with `fit(trainer, model, loader)`."""

from __future__ import annotations

import inspect
import math
import sys
import warnings
from pathlib import Path
from typing import Any

from slurm_miso import job
from slurm_miso.job import _adapter

_KEY = "slurm_miso"


def fit(trainer: Any, *arguments: Any, **options: Any) -> None:
    """A `ckpt_path` among the options holds for the job's first run. Later runs resume from our checkpoint."""
    directory = _adapter.claim_checkpoints()
    if not directory:
        trainer.fit(*arguments, **options)
        return
    path = directory / "lightning.ckpt"
    if path.exists():
        options["ckpt_path"] = str(path)
        if "weights_only" in inspect.signature(trainer.fit).parameters:
            options["weights_only"] = False  # the file is our own, in a private directory
    # Lightning would take SIGUSR1 for itself, and requeue the job a second time.
    trainer._accelerator_connector.cluster_environment.auto_requeue = False
    # The class comes from the trainer's own package: lightning and pytorch_lightning do not mix.
    package = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer"))
    base = sys.modules[package.__module__.rpartition(".trainer.trainer")[0]].Callback
    callback = type("Resizing", (_Resizing, base), {})(path)
    trainer.callbacks.append(callback)
    try:
        trainer.fit(*arguments, **options)
    finally:
        trainer.callbacks.remove(callback)


class _Resizing:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._bookmarks: list[Any] | None = None  # on their way into a checkpoint, or out of one
        self._has_worked = False

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._bookmarks = checkpoint.get(_KEY)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._bookmarks:
            checkpoint[_KEY] = self._bookmarks

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        load_states = trainer.fit_loop._load_combined_loader_states

        # No hook comes after Lightning has made a loader and before it starts to iterate over it.
        def load_states_and_wrap() -> None:
            load_states()
            self._make_replayable(trainer)

        trainer.fit_loop._load_combined_loader_states = load_states_and_wrap

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        vars(trainer.fit_loop).pop("_load_combined_loader_states", None)
        vars(trainer.fit_loop.epoch_loop).pop("advance", None)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        total = (trainer.max_epochs or -1) * trainer.num_training_batches
        limits = [n for n in (total, trainer.max_steps * trainer.accumulate_grad_batches) if 0 < n < math.inf]
        loop = trainer.fit_loop.epoch_loop
        job.begin(loop.batch_progress.total.completed, min(limits, default=None), ranks=_adapter.ranks())
        advance = loop.advance

        # No hook comes after all of a batch's hooks and its validation, and before the next batch is drawn.
        def advance_or_save(*arguments: Any) -> None:
            self._save_if_asked(trainer)
            advance(*arguments)

        loop.advance = advance_or_save

    def on_train_batch_end(self, *_: Any) -> None:
        self._has_worked = True
        job.advance()

    def _make_replayable(self, trainer: Any) -> None:
        """Left to itself, Lightning resumes an epoch with the loader's first batches again."""
        combined = trainer.fit_loop._combined_loader
        loader, *others = combined.flattened
        bookmarks, self._bookmarks = self._bookmarks, None
        if not others and not hasattr(loader, "load_state_dict"):
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            combined.flattened = [_adapter.Replayed(loader, bookmarks[_adapter.rank()] if bookmarks else None)]

    def _save_if_asked(self, trainer: Any) -> None:
        used = trainer.fit_loop.epoch_loop.batch_progress.current.completed
        accumulated = trainer.accumulate_grad_batches
        is_boundary = used % accumulated == 0 and (used > 0 or trainer.num_training_batches <= accumulated)
        if self._has_worked and is_boundary and _adapter.on_any_rank(job.save_requested()):
            _adapter.save_together(lambda: self._save(trainer, used))

    def _save(self, trainer: Any, used: int) -> None:
        loader = trainer.fit_loop._combined_loader.flattened[0]
        self._bookmarks = _adapter.from_each_rank(loader.bookmark(used) if hasattr(loader, "bookmark") else None)
        draft = self._path.with_name("draft.ckpt")
        try:
            trainer.save_checkpoint(draft, weights_only=False)
        finally:
            self._bookmarks = None
        trainer.strategy.checkpoint_io.teardown()  # waits for a write that runs in the background
        if trainer.is_global_zero:
            with job.atomic_path(self._path) as complete:
                draft.replace(complete)
        for logger in trainer.loggers:
            logger.save()
