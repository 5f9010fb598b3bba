"""Resizes one `Trainer.fit` of Lightning.

A resumed run does not load a Lightning checkpoint, which lacks the state of most callbacks, the running means and the
position in the loader. It starts as the first run did, and just before its first batch all of the trainer's state is
replaced with what was saved before a later batch.
"""

from __future__ import annotations

import contextlib
import math
import shutil
import signal
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator

from slurm_miso import job
from slurm_miso.job._resume import frames, loaders, randomness, ranks, training
from slurm_miso.job._resume.checkpoint import files_of_further_ranks
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.frameworks import intercepted, unknown_release

_FORMAT_1_KEY = "slurm_miso"
_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
_LOGGERS = ("CSVLogger", "TensorBoardLogger", "DummyLogger", "WandbLogger")
# Iterators, clock readings and handles of this process, by the name of the class that holds them.
_SKIPPED = {
    "Trainer": {"_signal_connector", "_checkpoint_connector", "profiler", "_train_start_time", "_last_val_time"},
    "_Loop": {
        "_combined_loader",
        "_data_fetcher",
        "_last_val_dl_reload_epoch",
        "advance",
        "on_run_start",
        "setup_data",
    },
    "ModelCheckpoint": {"_last_time_checked"},
    "SaveConfigCallback": {"overwrite"},
}
_SKIPPED_WHOLE = ("ProgressBar", "Timer", "LightningCLI", "WandbLogger", "_Launcher", "AsyncCheckpointIO")


def _class_names(value: object) -> set[str]:
    return {kind.__name__ for kind in type(value).__mro__ if "lightning" in kind.__module__}


def _skips(owner: object, key: str) -> bool:
    names = _class_names(owner)
    return any(name in _SKIPPED_WHOLE or key in _SKIPPED.get(name, ()) for name in names)


@contextlib.contextmanager
def resizable_fit(trainer: Any) -> Iterator[None]:
    # The Tuner's trial runs come before the real training in every run, like any other line before the loop.
    is_trial = any(_class_names(it) & {"LearningRateFinder", "BatchSizeFinder"} for it in trainer.callbacks)
    is_tuning = is_trial and any(frame.f_globals.get("__name__", "").endswith(".tuning") for frame in frames.stack())
    begun = None if is_tuning or trainer.fast_dev_run else training.begin()
    if not begun:
        yield
        return
    if obstacle := _obstacle(trainer, is_trial):
        begun.pin(obstacle)
    has_checkpoint = any(begun.directory.glob("lightning.*"))
    with contextlib.nullcontext() if obstacle and not has_checkpoint else _Fit(begun, trainer).attached():
        yield


def _obstacle(trainer: Any, has_finder: bool) -> str:
    package = next(kind for kind in type(trainer).__mro__ if kind.__module__.endswith(".trainer.trainer")).__module__
    if reason := unknown_release(package.partition(".")[0]):
        return reason
    strategy = next(kind.__name__ for kind in type(trainer.strategy).__mro__ if "lightning" in kind.__module__)
    if strategy not in _STRATEGIES or getattr(trainer.strategy, "_start_method", "popen") != "popen":
        return f"its strategy, {strategy}, cannot be resumed (use one device, or strategy='ddp')"
    if has_finder:
        return "a finder callback trains inside its fit (call the Tuner before fit)"
    for logger in trainer.loggers:
        if (names := _class_names(logger) - {"Logger"}) and names.isdisjoint(_LOGGERS):
            return (
                f"a resumed run would start a second run of its {type(logger).__name__} (use CSV, TensorBoard or W&B)"
            )
    return ""


class _Fit:
    def __init__(self, begun: training.Training, trainer: Any) -> None:
        self._training, self._trainer = begun, trainer
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._path = begun.directory / "lightning.pt"
        self._format_1_path = begun.directory / "lightning.ckpt"
        self._frames = frames.user_frames()
        self._position: loaders.LoaderPosition | None = None
        self._first_epoch = 0
        self._deliver_sigterm: Callable[[], object] = lambda: None
        self._reload: dict[str, Any] | None = None  # how the loader in use was made, if it is not the first one

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if self._path.exists() or self._format_1_path.exists():
                self._expect_earlier_files()
            stack.enter_context(intercepted(trainer._checkpoint_connector, "_select_ckpt_path", self._starting_point))
            stack.enter_context(intercepted(self._fit_loop, "setup_data", self._setup_data))
            stack.enter_context(intercepted(self._epoch_loop, "on_run_start", self._on_epoch_start))
            stack.enter_context(intercepted(self._epoch_loop, "advance", self._advance))
            stack.enter_context(intercepted(trainer._signal_connector, "_slurm_sigusr_handler_fn", self._own_requeue))
            if self._format_1_path.exists():
                io = trainer.strategy.checkpoint_io
                stack.enter_context(intercepted(io, "load_checkpoint", self._load_format_1))
            yield
            self._training.write_digest()

    def _own_requeue(self, save_and_requeue: Callable[..., None], *arguments: Any) -> None:
        """Lightning outlasts a time limit with a checkpoint of its own, from which the next run starts afresh."""
        self._training.pin("Lightning has saved, and is requeueing the job itself")
        self._training.startup.discard([self._path, self._format_1_path, *files_of_further_ranks(self._path)])
        save_and_requeue(*arguments)

    def _expect_earlier_files(self) -> None:
        for text in ("Checkpoint directory .* exists and is not empty", "Experiment logs directory .* exists"):
            warnings.filterwarnings("ignore", text)
        for callback in self._trainer.callbacks:
            if "SaveConfigCallback" in _class_names(callback):
                callback.overwrite = True

    def _starting_point(self, select: Callable[..., Any], *arguments: Any, **options: Any) -> str | None:
        """Every run starts from what the first did, although `ckpt_path="last"` may by now name another file."""
        kept = self._training.directory / "lightning-start.ckpt"
        for path in (kept, self._format_1_path):
            if path.exists() and not job._is_own(path):
                job._stop(f"its checkpoint belongs to another user: {path}")
        if self._format_1_path.exists():
            warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
            return str(self._format_1_path)
        if self._path.exists():
            return str(kept) if kept.exists() else None
        chosen = select(*arguments, **options)
        if chosen and not Path(chosen).is_file():
            self._training.pin("its ckpt_path is not a local file (download it first)")
        elif chosen and self._trainer.is_global_zero:
            self._training.startup.disregard(chosen)
            try:
                with job.atomic_path(kept) as draft:
                    shutil.copyfile(chosen, draft)
            except OSError as error:
                self._training.pin(f"its ckpt_path could not be copied for a later run ({error.strerror})")
        return chosen  # type: ignore[no-any-return]

    def _load_format_1(self, load: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if "weights_only" in options:
            options["weights_only"] = False  # the file is our own, in a private directory
        checkpoint = load(*arguments, **options)
        self._format_1_bookmarks = checkpoint.get(_FORMAT_1_KEY)
        return checkpoint

    def _new_position(self) -> loaders.LoaderPosition:
        flattened = self._fit_loop._combined_loader.flattened
        is_unsized = any(loaders.length_of(loader) is None for loader in flattened)
        if is_unsized and len(flattened) > 1:
            self._training.pin("one of its several training loaders has no length (give its data set a __len__)")
        return loaders.LoaderPosition(flattened, looks_ahead=is_unsized, skips=_skips)

    def _setup_data(self, setup_data: Callable[[], None]) -> None:
        before, random_state = self._fit_loop._combined_loader, randomness.current()
        setup_data()
        if self._position and self._fit_loop._combined_loader is not before:
            self._reload = {"epoch": self._trainer.current_epoch, "random": random_state}
            self._position = self._new_position()

    def _on_epoch_start(self, on_run_start: Callable[..., None], *arguments: Any) -> None:
        if self._position:
            self._position.begin_pass()
        on_run_start(*arguments)

    def _advance(self, advance: Callable[..., None], fetcher: Any) -> None:
        """No hook comes after all of a batch's hooks and its validation, and before the next batch is drawn."""
        if not self._position:
            self._enter(fetcher)
        elif self._training.is_asked_to_save() and not ranks.on_any(not self._position.is_ready()):
            self._training.save(self._path, self._capture, self._write)
            if self._training.is_pinned:
                self._deliver_sigterm()  # the save has failed, so a preemption takes its usual course
        assert self._position
        position, fetcher = self._position, self._fit_loop._data_fetcher
        completed = self._epoch_loop.batch_progress.total.completed
        iterator = fetcher.iterator
        fetcher.iterator = position.counting(iterator)
        try:
            advance(fetcher)
        finally:
            fetcher.iterator = iterator
        if self._epoch_loop.batch_progress.total.completed > completed:
            self._training.has_worked = True
            job.advance()

    def _enter(self, fetcher: Any) -> None:
        trainer = self._trainer
        if "DataLoaderIter" in type(fetcher).__name__:
            self._training.pin("its training_step draws from dataloader_iter (let it take a batch)")
        validation = self._epoch_loop.val_loop._combined_loader
        roots = {
            "model": trainer.lightning_module,
            "trainer": trainer,
            "loaders": list(self._fit_loop._combined_loader.flattened),
            "validation_loaders": list(validation.flattened) if validation else [],
        }
        self._training.watch({**roots, **frames.program_variables(self._frames)}, skips=_skips)
        self._training.end_startup()
        self._position, self._first_epoch = self._new_position(), trainer.current_epoch
        if self._format_1_path.exists():
            self._skip_format_1_batches(fetcher)
        saved = self._training.load(self._path)
        if saved:
            self._resume(saved)
        total = (trainer.max_epochs or -1) * trainer.num_training_batches
        limits = [n for n in (total, trainer.max_steps * trainer.accumulate_grad_batches) if 0 < n < math.inf]
        resumed_from = next((path for path in (self._path, self._format_1_path) if path.exists()), None)
        done = self._epoch_loop.batch_progress.total.completed
        job.begin(done, min(limits, default=None), ranks=ranks.count(), resumed_from=resumed_from)
        self._save_when_preempted()
        # When `fit` ends, Lightning restores the handlers that it found, and a late request would kill the program.
        if job._session and job._session.signal:
            trainer._signal_connector._original_handlers.pop(job._session.signal, None)

    def _save_when_preempted(self) -> None:
        """Lightning answers SIGTERM by exiting without a save. It removes its handler, and so ours, when `fit` ends."""
        handler = signal.getsignal(signal.SIGTERM)

        def on_sigterm(number: int, frame: Any) -> None:
            assert callable(handler)
            if job._save_if_preempted():
                self._deliver_sigterm = lambda: handler(number, frame)
            else:
                handler(number, frame)

        if job._gets_sigterm_when_preempted() and "_HandlersCompose" in _class_names(handler):
            signal.signal(signal.SIGTERM, on_sigterm)

    def _skip_format_1_batches(self, fetcher: Any) -> None:
        old = self._format_1_bookmarks and self._format_1_bookmarks[ranks.own()]
        if old and self._position:
            self._position.replay(loaders.bookmark_of_format_1(old), lambda: iter(fetcher), lambda: next(fetcher))
            if old["used"]:
                randomness.restore(old["now"], self._fit_loop._combined_loader.flattened[0])

    def _resume(self, saved: dict[str, Any]) -> None:
        if saved["reload"]:
            self._training.restore(saved)
            self._reload_as_before(saved["reload"])
        assert self._position
        fetcher = self._fit_loop._data_fetcher
        # In the epoch that every run starts with, the iterator has already been made, in the same way as before.
        start = None if saved["epoch"] == self._first_epoch else lambda: iter(fetcher)
        bookmark = saved["bookmark"]
        if not start and self._format_1_path.exists():
            bookmark = {**bookmark, "fetched": bookmark["fetched"] - self._position.fetched, "batch": None}
            bookmark["first_batch"] = None
        self._position.expect(bookmark)
        has_same_data = self._position.replay(bookmark, start, lambda: next(fetcher.iterator))
        missing = self._training.restore(saved)
        vars(fetcher).update(saved["fetcher"])
        for timer, state in zip(self._timers(), saved["timers"]):
            timer.load_state_dict(state)
        self._training.finish_resuming(saved, missing, has_same_data=has_same_data)
        if bar := self._trainer.progress_bar_callback:
            bar.on_train_epoch_start(self._trainer, self._trainer.lightning_module)

    def _reload_as_before(self, reload: dict[str, Any]) -> None:
        self._fit_loop.epoch_progress.current.processed = reload["epoch"]
        self._fit_loop._last_train_dl_reload_epoch = -math.inf
        randomness.restore(reload["random"])
        self._fit_loop.setup_data()
        self._epoch_loop.on_run_start(self._fit_loop._data_fetcher)

    def _timers(self) -> list[Any]:
        return [it for it in self._trainer.callbacks if "Timer" in _class_names(it)]

    def _capture(self) -> dict[str, Any]:
        assert self._position
        if getattr(self._trainer, "_val_check_time_interval", None) is not None:
            raise NotResumable("it validates by the clock (give val_check_interval in batches)")
        fetcher = vars(self._fit_loop._data_fetcher)
        return {
            "epoch": self._trainer.current_epoch,
            "bookmark": self._position.bookmark(),
            "reload": self._reload,
            "fetcher": {name: fetcher[name] for name in ("fetched", "done", "batches") if name in fetcher},
            "timers": [timer.state_dict() for timer in self._timers()],
            **self._training.capture(),
        }

    def _write(self, state: dict[str, Any]) -> None:
        self._training.write(self._path, state, first=self._await_background_checkpoints)

    def _await_background_checkpoints(self) -> None:
        io = self._trainer.strategy.checkpoint_io
        if self._training.is_asked_to_exit:
            io.teardown()
        elif executor := getattr(io, "_executor", None):  # it has one thread, and must stay usable
            executor.submit(lambda: None).result()
