"""Resizes one `Trainer.train` of Hugging Face Transformers.

The Trainer saves and loads the weights, the optimizer and its step, in a private folder that leaves the user's own
checkpoints and their rotation alone. We add what it leaves out: the state of callbacks and of the user's variables, the
running sums of the loss, and the exact position in the loader.
"""

from __future__ import annotations

import contextlib
import math
import shutil
from pathlib import Path
from typing import Any, Callable, Iterator

from slurm_miso import job
from slurm_miso.job import _disk, _paths
from slurm_miso.job._resume import frames, loaders, ranks, training
from slurm_miso.job._resume.checkpoint import files_of_further_ranks
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.frameworks import intercepted, unknown_release

_SUMS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos", "_initial_global_step")
# What the Trainer makes in `train`, restores by itself, or keeps for this process alone.
_TRAINER_OWN = {
    *("accelerator", "args", "callback_handler", "control", "lr_scheduler", "model_wrapped", "optimizer", "state"),
    *("_created_lr_scheduler", "_eval_dataloaders", "_memory_tracker", "_signature_columns", "_tr_loss", "is_in_train"),
    *("_inner_training_loop", "_maybe_log_save_evaluate", "_load_callback_state", "get_batch_samples", "_evaluate"),
    *("_save_checkpoint", "_load_rng_state", "current_gradient_accumulation_steps", "eval_dataloader"),
    *("neftune_hook_handle", "push_in_progress", "_initial_num_input_tokens_seen", *_SUMS),
}
_SET_BY_ARGUMENTS = ("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps")
_SKIPPED_WHOLE = {"ProgressCallback", "NotebookProgressCallback", "TrainingArguments", "PreTrainedTokenizerBase"}
_TRACKERS = ("TensorBoardCallback", "WandbCallback", "MLflowCallback")  # `hazards` checks the last two


def resizable_train(trainer: Any, train: Callable[..., Any], options: dict[str, Any]) -> Any:
    begun = training.begin()
    if not begun:
        return train(**options)
    adapter = _Train(begun, trainer)
    if obstacle := _obstacle(trainer, options):
        begun.pin(obstacle)
    return train(**options) if obstacle and not adapter.checkpoint else adapter.run(train, options)


def _obstacle(trainer: Any, options: dict[str, Any]) -> str:
    if reason := unknown_release("transformers"):
        return reason
    arguments = trainer.args
    for is_set, reason in (
        (options.get("trial") is not None, "it is a trial of a hyperparameter search (run each trial as a job)"),
        (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled, "DeepSpeed and FSDP cannot be resumed (turn it off)"),
        (arguments.auto_find_batch_size, "auto_find_batch_size depends on the slice (set the batch size)"),
        (arguments.ignore_data_skip, "ignore_data_skip would start the epoch again (set it to False)"),
    ):
        if is_set:
            return reason
    for callback in trainer.callback_handler.callbacks:
        name = type(callback).__name__
        if type(callback).__module__.startswith("transformers.integrations") and name not in _TRACKERS:
            return f"a resumed run would start a second run in {name} (leave it out of report_to)"
    return ""


class _Train:
    def __init__(self, begun: training.Training, trainer: Any) -> None:
        self._training, self._trainer = begun, trainer
        self._list = begun.directory / "complete"  # the Trainer writes in place, so a folder counts once it is here
        self._frames = frames.user_frames()
        self.checkpoint = next((path for path in self._complete() if path.is_dir()), None)
        self._stack = contextlib.ExitStack()
        self._position: loaders.LoaderPosition | None = None
        self._interrupted: dict[str, Any] | None = None  # until the batches of that epoch have been skipped
        self._given: object = None  # the Trainer's iterator for this epoch
        self._batches: Iterator[Any] = iter(())
        self._counted_step = 0
        self._skipped = 0  # batches of this epoch that the Trainer has skipped, for a checkpoint that is not ours
        self._has_just_saved = False

    def _complete(self) -> list[Path]:
        if not self._list.exists():
            return []
        folders = list(map(Path, self._list.read_text().splitlines()))
        for path in (self._list, *folders):
            if path.exists() and not job._is_own(path):
                job._stop(f"its checkpoint belongs to another user: {path}")
        return folders

    def _state_path(self, checkpoint: Path) -> Path:
        return self._training.directory / f"state-{checkpoint.name}.pt"

    def _load(self) -> dict[str, Any] | None:
        return self._training.load(self._state_path(self.checkpoint)) if self.checkpoint else None

    def _intercept(self, name: str, replacement: Callable[..., Any]) -> None:
        self._stack.enter_context(intercepted(self._trainer, name, replacement))

    def run(self, train: Callable[..., Any], options: dict[str, Any]) -> Any:
        trainer = self._trainer
        with self._stack:
            if self.checkpoint:
                options = {**options, "resume_from_checkpoint": str(self.checkpoint)}
                self._intercept("_evaluate", self._evaluate)
            if self.checkpoint and self._state_path(self.checkpoint).exists():  # we restore both, and more exactly
                self._intercept("_load_callback_state", lambda original: None)
                self._intercept("_load_rng_state", lambda original, checkpoint: None)
            self._intercept("_inner_training_loop", self._training_loop)
            self._intercept("get_batch_samples", self._get_batch_samples)
            self._intercept("_save_checkpoint", self._save_users_checkpoint)
            self._intercept("_maybe_log_save_evaluate", self._after_step_or_epoch)
            self._stack.enter_context(intercepted(trainer.callback_handler, "on_epoch_begin", self._on_epoch_begin))
            result = train(**options)
        best = ("best_metric", "best_model_checkpoint")
        self._training.write_digest([(f"trainer.state.{name}", getattr(trainer.state, name)) for name in best])
        return result

    def _skips(self, owner: object, key: str) -> bool:
        names = {kind.__name__ for kind in type(owner).__mro__ if kind.__module__.startswith("transformers")}
        if names & _SKIPPED_WHOLE or owner is self._trainer.accelerator:
            return True
        if owner is self._trainer and key in _TRAINER_OWN:
            return True
        return key in ("forward", "_original_forward", "_is_accelerate_prepared")  # accelerate sets these

    def _training_loop(self, loop: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        roots = {"model": trainer.model, "trainer": trainer, "callbacks": list(trainer.callback_handler.callbacks)}
        self._training.watch({**roots, **frames.program_variables(self._frames)}, skips=self._skips)
        return loop(*arguments, **options)

    def _evaluate(self, evaluate: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """The first run has done the evaluation of `eval_on_start`."""
        return evaluate(*arguments, **options) if self._position else None

    def _on_epoch_begin(self, on_epoch_begin: Callable[..., Any], arguments: Any, state: Any, control: Any) -> Any:
        if not self._position:
            self._enter()
        return control if self._interrupted else on_epoch_begin(arguments, state, control)

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def _steps_per_epoch(self) -> int:
        length, arguments = loaders.length_of(self._loader), self._trainer.args
        return math.ceil(length / arguments.gradient_accumulation_steps) if length else int(arguments.max_steps)

    def _enter(self) -> None:
        trainer = self._trainer
        self._training.end_startup()
        # A callback may keep one of these, and must then get the resumed run's.
        names = ("state", "control", "optimizer", "lr_scheduler", "accelerator", "model_wrapped")
        made = {f"trainer.{name}": getattr(trainer, name) for name in names}
        self._training.snapshot.objects.update(made, train_dataloader=self._loader)
        self._position = loaders.LoaderPosition([self._loader], looks_ahead=True, skips=self._skips)
        saved = self._load()
        if saved and saved["bookmark"]:
            self._interrupted = saved
            self._position.expect(saved["bookmark"])
        elif saved:
            loaders.set_workers(self._loader, live=saved["has_live_workers"])
            self._restore(saved, has_same_data=True)
        else:
            self._skipped = trainer.state.global_step % self._steps_per_epoch * trainer.args.gradient_accumulation_steps
        self._counted_step = trainer.state.global_step
        job.begin(self._counted_step, trainer.state.max_steps, ranks=ranks.count(), resumed_from=self.checkpoint)

    def _restore(self, saved: dict[str, Any], *, has_same_data: bool) -> None:
        trainer = self._trainer
        for name in saved["live_evaluation_loaders"]:
            loaders.set_workers(trainer.get_eval_dataloader(None if name == "eval" else name), live=True)
        missing = self._training.restore(saved)
        vars(trainer).update(saved["sums"])
        vars(trainer.state).update(saved["trainer_state"])
        self._running_loss().copy_(saved["running_loss"])
        self._training.finish_resuming(saved, missing, has_same_data=has_same_data)

    def _running_loss(self) -> Any:
        if hasattr(self._trainer, "_tr_loss"):
            return self._trainer._tr_loss
        loop = next(frame for frame in frames.stack() if "tr_loss" in frame.f_code.co_varnames)
        return loop.f_locals["tr_loss"]

    def _get_batch_samples(self, get: Callable[..., Any], iterator: Iterator[Any], *arguments: Any) -> Any:
        assert self._position
        if iterator is not self._given:
            self._skipped *= self._given is None
            self._given = self._batches = iterator
            self._position.begin_pass()
        if saved := self._interrupted:
            # The Trainer skips by index, and so draws other augmentations. Its iterator is left unused.
            self._interrupted, self._skipped, loader = None, saved["skipped"], self._loader
            if self._skipped:
                loader = self._trainer.accelerator.skip_first_batches(loader, self._skipped)
                loader.set_epoch(int(self._trainer.state.epoch))
            self._batches = iter(loader)
            has_same_data = self._position.replay(saved["bookmark"], lambda: None, self._batches.__next__)
            self._restore(saved, has_same_data=has_same_data)
        return get(self._position.counting(self._batches), *arguments)

    def _save_users_checkpoint(self, save: Callable[..., None], *arguments: Any, **options: Any) -> None:
        save(*arguments, **options)
        self._has_just_saved = not self._trainer.args.save_only_model

    def _after_step_or_epoch(self, log_save_evaluate: Callable[..., None], *arguments: Any, **options: Any) -> None:
        self._has_just_saved = False
        log_save_evaluate(*arguments, **options)
        state, control = self._trainer.state, self._trainer.control
        is_epoch_over = state.global_step == self._counted_step
        if not is_epoch_over:
            self._counted_step, self._training.has_worked = state.global_step, True
            job.advance()
        # After an epoch's last step, its own evaluation and save are still to come.
        is_last_step = not is_epoch_over and (state.epoch % 1 == 0 or control.should_epoch_stop)
        if is_last_step or control.should_training_stop:
            return
        name = f"checkpoint-{state.global_step}"
        is_asked = self._training.is_asked_to_save()
        if (is_asked or self._has_just_saved) and not is_epoch_over and self._waits_for_the_next_pass():
            return
        if self._has_just_saved and not self._training.is_asked_to_exit:
            # A job that runs out of memory, or loses its node, then goes on from the user's checkpoint.
            folder = Path(self._trainer.args.output_dir).absolute() / name
        elif is_asked:
            folder = self._training.directory / name
        else:
            return
        self._training.save(self._list, lambda: self._capture(is_epoch_over), lambda it: self._write(folder, it))

    def _waits_for_the_next_pass(self) -> bool:
        assert self._position
        return ranks.on_any(not self._position.is_ready())

    def _capture(self, is_epoch_over: bool) -> dict[str, Any]:
        assert self._position
        trainer, state = self._trainer, self._trainer.state
        whole_epochs, steps = divmod(state.global_step, self._steps_per_epoch)
        if (steps == 0) != is_epoch_over or whole_epochs != int(state.epoch):
            raise NotResumable("an epoch ended early, and the Trainer resumes by step (give the data set a __len__)")
        evaluation_loaders = getattr(trainer, "_eval_dataloaders", {})
        trained = {id(parameter) for parameter in trainer.model.parameters() if parameter.requires_grad}
        captured = self._training.capture(
            [self._loader, *evaluation_loaders.values()], is_saved_elsewhere=lambda tensor: id(tensor) in trained
        )
        weights = set(map(id, (*trainer.model.parameters(), *trainer.model.buffers())))
        return {
            **captured,
            # The Trainer has loaded the weights by the time of the next run's snapshot.
            "checksums": self._training.snapshot.checksums(apart_from=weights),
            "bookmark": None if is_epoch_over else self._position.bookmark(),
            "skipped": self._skipped,
            "has_live_workers": loaders.has_live_workers(self._loader),
            "live_evaluation_loaders": [
                name for name, it in evaluation_loaders.items() if loaders.has_live_workers(it)
            ],
            "sums": {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)},
            "trainer_state": {name: it for name, it in vars(state).items() if name not in _SET_BY_ARGUMENTS},
            "running_loss": self._running_loss(),
        }

    def _write(self, folder: Path, captured: dict[str, Any]) -> None:
        is_ours = self._training.is_asked_to_exit or not self._has_just_saved

        def write_folder() -> None:
            if is_ours:
                self._write_own(folder)
            with _paths.for_ourselves():
                for path in (*folder.rglob("*"), folder):
                    _disk.flush(path)

        try:
            # This also waits for every rank.
            self._training.write(self._state_path(folder), captured, self._list, first=write_folder)
        except Exception:
            if is_ours and folder not in self._complete():
                shutil.rmtree(folder, ignore_errors=True)  # the disk may be full
            raise
        if ranks.own() == 0:
            self._note(folder)

    def _write_own(self, folder: Path) -> None:
        trainer = self._trainer
        trainer.save_model(str(folder), _internal_call=True)
        trainer._save_optimizer_and_scheduler(str(folder))
        trainer._save_scaler(str(folder))
        trainer._save_rng_state(str(folder))
        if trainer.args.should_save:
            trainer.state.save_to_json(str(folder / "trainer_state.json"))
        if self._training.is_asked_to_exit and hasattr(trainer, "_finish_current_push"):
            trainer._finish_current_push()

    def _note(self, written: Path) -> None:
        # The user's may be rotated away, so our latest stays behind it.
        directory = self._training.directory
        ours = [path for path in (written, *self._complete()) if path.parent == directory][:1]
        kept = list(dict.fromkeys([written, *ours]))
        with job.atomic_path(self._list) as draft:
            draft.write_text("".join(f"{path}\n" for path in kept))
        for folder in set(directory.glob("checkpoint-*")) - set(ours):
            shutil.rmtree(folder, ignore_errors=True)
        for file in set(directory.glob("state-*.pt")) - set(map(self._state_path, kept)):
            for each in (file, *files_of_further_ranks(file)):
                each.unlink()
