"""The Hugging Face Trainer. Replace `trainer.train()` with `train(trainer)`."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from slurm_miso import job
from slurm_miso.job import _adapter


def train(trainer: Any, **options: Any) -> Any:
    """A `resume_from_checkpoint` among the options holds until the job has a checkpoint of its own."""
    directory = _adapter.claim_checkpoints()
    if not directory:
        return trainer.train(**options)
    callback = _Resizing(directory)
    if latest := callback.latest():
        options["resume_from_checkpoint"] = str(latest)
    trainer.add_callback(callback)
    try:
        return trainer.train(**options)
    finally:
        trainer.remove_callback(callback)


class _Resizing(TrainerCallback):
    """The Trainer writes a checkpoint in place, so one counts only once the file `complete` names it."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._list = directory, directory / "complete"
        self._own_arguments: dict[str, Any] | None = None  # while ours stand in for them

    def _complete(self) -> list[Path]:
        return list(map(Path, self._list.read_text().splitlines())) if self._list.exists() else []

    def latest(self) -> Path | None:
        return next((path for path in self._complete() if path.is_dir()), None)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job.begin(state.global_step, state.max_steps, ranks=_adapter.ranks())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        job.advance()
        if args.save_only_model:
            job.pin("save_only_model leaves the optimizer out of its checkpoints")
            return
        # An epoch's own evaluation and save follow its last step, and must not be skipped.
        is_inside_epoch = state.epoch % 1 or state.max_steps <= state.num_train_epochs
        if is_inside_epoch and not control.should_training_stop and _adapter.on_any_rank(job.save_requested()):
            self._redirect_save(args, control)

    def _redirect_save(self, args: Any, control: Any) -> None:
        """A save that was due anyway stays the user's. Ours is private, rotates nothing and uploads nothing."""
        ours = {"output_dir": str(self._directory), "save_total_limit": None, "push_to_hub": False}
        self._own_arguments = {name: getattr(args, name) for name in ours}
        if not control.should_save:
            vars(args).update(ours)
        control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        written = Path(args.output_dir).absolute() / f"checkpoint-{state.global_step}"
        own_arguments, self._own_arguments = self._own_arguments, None
        if own_arguments is None:
            self._note(written, args)
            return
        vars(args).update(own_arguments)
        _adapter.save_together(lambda: self._note(written, args))

    def _note(self, written: Path, args: Any) -> None:
        _adapter.on_any_rank(False)  # every rank has written its part
        if not args.should_save or args.save_only_model:
            return
        # The user's may be rotated away, so our latest stays behind it.
        ours = [path for path in (written, *self._complete()) if path.parent == self._directory][:1]
        with job.atomic_path(self._list) as draft:
            draft.write_text("".join(f"{path}\n" for path in dict.fromkeys([written, *ours])))
        for path in set(self._directory.glob("checkpoint-*")) - set(ours):
            shutil.rmtree(path, ignore_errors=True)
