"""Makes the lines before the training loop do in every run what they did in the first.

The first run is only observed: it keeps the seeds that Python, numpy and PyTorch chose, the names that were made from
the clock, and what the folders held. These are stored with each checkpoint, and a later run is given them again.
"""

from __future__ import annotations

import atexit
import functools
import os
import pickle
import random
import sys
import zlib
from pathlib import Path
from typing import Any, Callable, TypeVar

from slurm_miso import job
from slurm_miso.job import _disk, _folders, _paths, _requests
from slurm_miso.job._resume.clock_names import ClockNames
from slurm_miso.job._resume.folder_answers import FolderAnswers
from slurm_miso.job._resume.imports import after_import
from slurm_miso.job._resume.outside_effects import OutsideEffects
from slurm_miso.job._resume.own_rows import OwnRows
from slurm_miso.job._resume.written_files import WrittenFiles, flush_open_files, forget_earlier_checkpoint

T = TypeVar("T")
_VERSION = 1
_H5PY_FLAGS = {
    "r": os.O_RDONLY,
    "r+": os.O_RDWR,
    "a": os.O_RDWR | os.O_CREAT,
    "w": os.O_RDWR | os.O_CREAT | os.O_TRUNC,
    "x": os.O_RDWR | os.O_CREAT | os.O_EXCL,
    "w-": os.O_RDWR | os.O_CREAT | os.O_EXCL,
}
_LIGHTNING_LOGGERS = (
    ("lightning.fabric.loggers.csv_logs", "CSVLogger"),
    ("lightning.pytorch.loggers.tensorboard", "TensorBoardLogger"),
    ("lightning_fabric.loggers.csv_logs", "CSVLogger"),
    ("pytorch_lightning.loggers.tensorboard", "TensorBoardLogger"),
)


class Startup:
    def __init__(self) -> None:
        self._identity = _process_identity()
        self._name = f"startup-{zlib.crc32(self._identity.encode(errors='replace')):08x}"
        self.directory = directory = _folders.of_adapter(_folders.own_run_id(), job._stage())
        self._path = directory / f"{self._name}.pickle"
        self._next_path = directory / f"{self._name}.next"
        with _paths.for_ourselves():
            # A process that starts after the training repeats nothing.
            stored = {} if (directory / begun_marker()).exists() else self._read()
            saved_s = self._path.stat().st_mtime if "files" in stored else 0.0
        self.is_resuming = "files" in stored
        self._earlier: dict[str, list[Any]] = stored.get("answers", {})
        self._answers: dict[str, list[Any]] = {}
        self.has_begun_training = False
        self.files = WrittenFiles(directory, self._name, stored.get("files"), saved_s)
        self._shared_file = self.files.undo_lost_work()
        self.folders = FolderAnswers(str(directory), stored.get("folders"), is_resuming=self.is_resuming)
        is_same_command = self.is_resuming or stored.get("arguments") == sys.argv
        self.clock = ClockNames(stored.get("clock", {}) if is_same_command else None)
        self.effects = OutsideEffects(_program())
        job._at_loop_start.append(self._stop_observing)
        job._after_own_save.append(self._store_clock_names)
        if "SLURM_MISO_WATCHED" in os.environ:  # and not in a rehearsal
            self._rows = OwnRows(self._name)
            job._before_own_loop.append(self._begin_own_loop)
        if self.is_resuming:
            atexit.register(self.files.put_back_if_still_aside)

    def _read(self) -> dict[str, Any]:
        self._settle()
        stored: dict[str, Any] = pickle.loads(self._path.read_bytes()) if _folders.is_own(self._path) else {}
        is_gone = "checkpoint" in stored and not (self.directory / stored["checkpoint"]).exists()
        return {} if is_gone else stored

    def same_as_first_run(self, question: str, answer: Callable[[], T]) -> T:
        """The answer that the first run got when it asked this question for the same time."""
        if self.has_begun_training:
            return answer()
        given, earlier = self._answers.setdefault(question, []), self._earlier.get(question, [])
        result: T = earlier[len(given)] if len(given) < len(earlier) else answer()
        given.append(result)
        return result

    def take_directory(self) -> str:
        """Returns why the adapter must leave this training alone, if it must."""
        problem = _folders.make(self.directory, job._stage())
        if problem:
            return f"it cannot write checkpoints in {str(self.directory)[-80:]}: {problem} (set SLURM_MISO_CHECKPOINTS)"
        try:
            (self.directory / begun_marker()).touch(exist_ok=False)
        except FileExistsError:
            return "it trains a second model (give each its own `slurm-miso run --stage`)"
        if wrapper := job._wrapper():
            wrapper.adapters_dir, wrapper.shared_file = str(self.directory), self.files.shared_file
            wrapper.can_always_go_back = self.files.can_always_go_back
        job._after_own_save[:] = [self.files.note_exit_after_save]
        return ""

    def begin_loop(self) -> None:
        job._begin_loop()

    def _stop_observing(self) -> None:
        self.has_begun_training = True
        for observer in (self.folders, self.clock, self.effects):
            observer.end()
        self.files.stable_names += self.clock.repeated([it.path for it in self.files.creations])
        self.files.begin_loop()

    def end_replay(self) -> list[str]:
        """The program is back where it saved. Returns the files that it wrote before, and that are now missing."""
        missing = self.files.put_back()
        if name := self._shared_file:
            job._stop(f"it has gone back to its last checkpoint, and cannot take back what it then wrote to {name}")
        return missing

    def disregard(self, path: str) -> None:
        """For an input of which the adapter keeps a copy, so that it may change."""
        _requests.ask("disregard", path=_requests.name_of(_paths.absolute(path)))

    def discard(self, checkpoints: list[Path]) -> None:
        """The program has a newer checkpoint of its own, so its next start is a first one."""
        for path in (*checkpoints, self._path, self._next_path):
            path.unlink(missing_ok=True)
        _requests.ask("forget")

    def before_checkpoint(self, checkpoint: Path) -> None:
        """Our record and the checkpoint must change together. So the new record counts once that file is replaced."""
        self._write(
            self._next_path,
            checkpoint=checkpoint.name,
            replaces=_disk.identity(checkpoint),
            answers=self._answers,
            files=self.files.record(),
            folders=self.folders.record(),
            clock=self._clock_names(),
        )

    def after_checkpoint(self) -> None:
        """Also after one that has failed."""
        with _paths.for_ourselves():
            if stored := self._settle():
                self.files.note_checkpoint(stored["files"], self._path.stat().st_mtime)

    def _settle(self) -> dict[str, Any] | None:
        """Returns the new record, if its checkpoint has been written."""
        if not _folders.is_own(self._next_path):
            return None
        stored: dict[str, Any] = pickle.loads(self._next_path.read_bytes())
        if _disk.identity(self.directory / stored["checkpoint"]) == stored["replaces"]:
            self._next_path.unlink()
            return None
        forget_earlier_checkpoint(self.directory, self._name)
        self._next_path.replace(self._path)
        _disk.flush(self.directory)
        return stored

    def _begin_own_loop(self, batches: int) -> None:
        def note_rows() -> None:
            assert job._session
            flush_open_files()
            self._rows.after_save(job._session.batches, self.files.appended_alone())

        self._rows.before_loop(batches)
        job._after_own_save.append(note_rows)

    def _store_clock_names(self) -> None:
        """A program that saves by itself answers for its own first lines, but it too should keep its folder."""
        names = self._clock_names()
        if names and not _folders.make(self.directory, job._stage()):
            self._write(self._path, clock=names, arguments=sys.argv)

    def _clock_names(self) -> object:
        return self.clock.record(it.path for it in self.files.creations)

    def _write(self, path: Path, **content: object) -> None:
        with job.atomic_path(path) as draft:
            draft.write_bytes(pickle.dumps({"version": _VERSION, **content}, protocol=4))

    def repeat_seeds(self) -> None:
        # A rehearsal sets this variable, so that its two runs of an unseeded program can be compared.
        wanted = os.environ.get("SLURM_MISO_SEED")
        seeds = random.Random(f"{wanted} {self._identity}") if wanted else None

        def in_python() -> object:
            return random.Random(seeds.getrandbits(64)).getstate() if seeds else random.getstate()

        def in_torch(torch: Any) -> None:
            seed = self.same_as_first_run("torch", lambda: seeds.getrandbits(63) if seeds else torch.initial_seed())
            if torch.initial_seed() != seed:
                torch.default_generator.manual_seed(seed)
            if not torch.cuda.is_initialized():
                # Left alone, each CUDA generator would take a seed of its own from the system when it is first used.
                torch.cuda.manual_seed_all(seed)

        def in_numpy(module: Any) -> None:
            def state() -> tuple[Any, ...]:
                name, key, *rest = (module.RandomState(seeds.getrandbits(32)) if seeds else module).get_state()
                return (name, key.tolist(), *rest)

            module.set_state(self.same_as_first_run("numpy", state))
            entropy = seeds.getrandbits if seeds else module.bit_generator.randbits  # what default_rng() starts from
            module.bit_generator.randbits = lambda bits: self.same_as_first_run("entropy", lambda: entropy(bits))

        random.setstate(self.same_as_first_run("random", in_python))  # type: ignore[arg-type]
        after_import("torch", in_torch)
        after_import("numpy.random", in_numpy)

    def watch_native_writers(self) -> None:
        def announce(owner: Any, name: str) -> None:
            """Each of these functions takes the file's name as its second argument."""
            original = getattr(owner, name, None)

            def write(*arguments: Any, **options: Any) -> Any:
                if len(arguments) > 1 and isinstance(arguments[1], (str, os.PathLike)):
                    # The library opens the file in C, where no audit hook would see it.
                    sys.audit("open", arguments[1], "w", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
                return original(*arguments, **options)  # type: ignore[misc]

            if original:
                setattr(owner, name, write)

        def in_torch(module: Any) -> None:
            if writer := getattr(module, "_open_zipfile_writer_file", None):
                announce(writer, "__init__")

        def in_h5py(module: Any) -> None:
            original = module.File.__init__

            @functools.wraps(original)
            def initialise(file: Any, name: Any, mode: Any = "r", *arguments: Any, **options: Any) -> None:
                if isinstance(name, (str, os.PathLike)) and mode in _H5PY_FLAGS:
                    sys.audit("open", name, None, _H5PY_FLAGS[mode])
                original(file, name, mode, *arguments, **options)

            module.File.__init__ = initialise

        after_import("h5py", in_h5py)
        after_import("torch.serialization", in_torch)
        for module_name in ("safetensors.torch", "safetensors.numpy"):
            after_import(module_name, lambda module: announce(module, "serialize_file"))

    def repeat_log_folders(self) -> None:
        for module_name, class_name in _LIGHTNING_LOGGERS:
            after_import(module_name, functools.partial(self._repeat_version, class_name))
        for module_name in ("transformers.training_args", "transformers.integrations.integration_utils"):
            after_import(module_name, self._repeat_trainer_folder)
        after_import("torch.utils.tensorboard.writer", self._repeat_tensorboard_folder)
        if self.is_resuming:
            for module_name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
                after_import(module_name, self._drop_repeated_events)

    def _drop_repeated_events(self, module: Any) -> None:
        original = module.FileWriter.add_event

        def add_event(*arguments: Any, **options: Any) -> None:
            if not self.files.is_replaying:
                original(*arguments, **options)

        module.FileWriter.add_event = add_event

    def _repeat_version(self, class_name: str, module: Any) -> None:
        kind = getattr(module, class_name, None)
        if original := getattr(kind, "_get_next_version", None):
            kind._get_next_version = lambda logger: self.same_as_first_run(class_name, lambda: original(logger))  # type: ignore[union-attr]

    def _repeat_trainer_folder(self, module: Any) -> None:
        if original := getattr(module, "default_logdir", None):
            module.default_logdir = lambda: self.files.note_stable_name(self.same_as_first_run("logdir", original))

    def _repeat_tensorboard_folder(self, module: Any) -> None:
        original = module.SummaryWriter.__init__

        @functools.wraps(original)
        def initialise(writer: Any, log_dir: Any = None, *arguments: Any, **options: Any) -> None:
            def choose_a_folder() -> str:
                original(writer, None, *arguments, **options)
                return str(writer.log_dir)

            if not log_dir:
                log_dir = self.files.note_stable_name(self.same_as_first_run("SummaryWriter", choose_a_folder))
            if "log_dir" not in vars(writer):
                original(writer, log_dir, *arguments, **options)

        module.SummaryWriter.__init__ = initialise


def begun_marker() -> str:
    """The name of the file which says that this rank has begun a training since the wrapper started the program."""
    names = ("SLURM_MISO_RUN", "SLURM_MISO_SOCKET", "TORCHELASTIC_RESTART_COUNT", "RANK", "LOCAL_RANK")
    return "-".join([".claimed", *(os.environ.get(name, "") for name in names)])


def _program() -> str:
    """The script, or the module of `python -m`, which `sys.argv` does not hold yet."""
    words = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[:-1]
    return words[max(0, len(words) - len(sys.argv))]


def _process_identity() -> str:
    """The script and the rank. Other processes of the job keep their own seeds, as they would without us."""
    return " ".join([_program(), *(os.environ.get(name, "") for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))])


_startup: Startup | None = None


def observe() -> Startup | None:
    """None outside `slurm-miso run`. The wrapper's sitecustomize calls this first; in a container, an adapter does."""
    global _startup
    if _startup is None and os.environ.get("SLURM_MISO_RUN_ID") and sys.platform == "linux":
        _startup = Startup()
        _startup.repeat_seeds()
        _startup.repeat_log_folders()
        _startup.watch_native_writers()
    return _startup
