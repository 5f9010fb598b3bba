"""One training that can be resized: its checkpoint, the checks before a save, and the checks after a resume."""

from __future__ import annotations

import contextlib
import gc
import json
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any, Callable, Collection, Dict, Iterable, Iterator, Mapping, NoReturn

from slurm_miso import job
from slurm_miso.job import _leaving, _requests
from slurm_miso.job._resume import (
    checkpoint,
    checksums,
    differences,
    first_values,
    hazards,
    hidden,
    loaders,
    namespaces,
    obstacles,
    randomness,
    ranks,
    startup,
)
from slurm_miso.job._resume.contents import Aspect
from slurm_miso.job._resume.digest import digest
from slurm_miso.job._resume.errors import NotResumable, say
from slurm_miso.job._resume.pytorch import torch, uses_cuda
from slurm_miso.job._resume.snapshot import ObjectSnapshot

_Capture = Callable[[], Dict[str, Any]]
_Write = Callable[[Dict[str, Any]], None]
_NO_SAVE, _SAVE_AND_GO_ON, _SAVE_AND_EXIT = range(3)  # where ranks differ, the highest counts


def begin() -> Training | None:
    """None outside the wrapper, and for any training after a program's first, which must not load the first's state."""
    observed = startup.observe()
    if not observed or Training.is_inside_an_item:
        return None
    obstacle = observed.take_directory()
    if obstacle:
        job.pin(obstacle)
        return None
    return Training(observed.directory, observed)


class Training:
    is_inside_an_item = False  # of a list of work, which is saved only between two

    def __init__(self, directory: Path, observed: startup.Startup) -> None:
        self.directory, self.startup = directory, observed
        self.snapshot = ObjectSnapshot({})
        self.has_worked = self._is_pinned = False
        self.checkpoint: checkpoint.Checkpoint | None = None  # while it is being resumed from
        self._wanted, self._asked_s = _NO_SAVE, 0.0
        self._has_told_of_a_failure = False
        self._reopened: set[str] = set()
        self._second_outputs: list[str] = []
        self._settings: dict[str, object] = {}
        self._modules: set[str] = set()
        self._environment: dict[str, str] = {}
        self._working_directory: Path | None = None
        self._compared: set[str] | None = None  # the names that the first run had checksums for

    @property
    def is_pinned(self) -> bool:
        """By us, or by the program itself."""
        wrapper = job._wrapper()
        return self._is_pinned or bool(wrapper and wrapper.pinned_because)

    def pin(self, reason: object) -> None:
        if not self.is_pinned:
            job.pin(str(reason))
        self._is_pinned = True

    def watch(self, roots: Mapping[str, object], **options: Any) -> None:
        """Takes the snapshot. Every run must call this at the same place, before it loads a checkpoint of ours."""
        self._modules = set(sys.modules)
        self._environment = namespaces.environment()
        with self._pinning_on_failure():
            self._working_directory = Path.cwd()
            self.snapshot = ObjectSnapshot(roots, **options)
            self._settings = differences.settings_of(self.snapshot.objects)

    def end_startup(self) -> None:
        """The lines that every run repeats are over."""
        self.startup.begin_loop()
        self.note_open_files()
        with self._pinning_on_failure():
            hazards.check_startup(self.startup)
            self.snapshot.check()
            obstacles.check_threads(waits=False)

    @contextlib.contextmanager
    def _pinning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except NotResumable as error:
            self.pin(error)
        except Exception as error:  # we look into arbitrary objects, and must not be what ends the program
            traceback.print_exc()
            self.pin(f"its state could not be examined ({type(error).__name__}, see above)")

    def note_open_files(self) -> None:
        """At a place that a resumed run passes too, so that it will have opened the same files."""
        self._reopened |= {file.path for file in self.startup.files.open_for_writing()}

    def load(self, path: Path) -> dict[str, Any] | None:
        """This rank's part of the checkpoint, which lasts until `finish_resuming`."""
        if not path.exists():
            return None
        self.checkpoint = checkpoint.Checkpoint(path)
        self.snapshot.keep_copies(of_tensors=False)  # what runs before the place of the save must be undone
        return self.checkpoint.state

    def write(
        self, path: Path, state: dict[str, Any], decisive: Path | None = None, first: Callable[[], None] = lambda: None
    ) -> None:
        """The checkpoint counts once `decisive` has been replaced. `first` writes any other files that it needs."""

        def prepare() -> None:
            first()
            self.startup.before_checkpoint(decisive or path)

        checkpoint.write(path, state, prepare)

    def capture(
        self, other_loaders: Iterable[object] = (), calls: Mapping[str, Aspect] | None = None, **options: Any
    ) -> dict[str, Any]:
        """All that has changed since the snapshot. Raises NotResumable."""
        data_loaders = {path: it for path, it in self.snapshot.objects.items() if loaders.has_live_workers(it)}
        random_state = randomness.current()
        try:
            hazards.check_before_save(self.startup, self._reopened)
            if self._working_directory not in (None, Path.cwd()):
                raise NotResumable("it has changed its working directory inside the loop (do that before the loop)")
            obstacles.check_threads(waits=True)
            self.snapshot.check()
            loaders.check_workers([*data_loaders.values(), *other_loaders])
            late_modules = namespaces.imported_since(self._modules)
            changes = self.snapshot.changes(
                namespaces={**(calls or {}), **namespaces.of_modules(late_modules)},
                also=differences.perhaps_uninitialised(self.snapshot.objects),
                **options,
            )
            return {
                "changes": changes,
                "late_modules": late_modules,
                "environment": namespaces.environment_changes(self._environment),
                "slurm_run": _slurm_run(),
                "checksums": self._checksums(),
                "settings": self._settings,
                "first_values": first_values.record(self.snapshot, self.startup.files),
                "live_workers": list(data_loaders),
                "random": random_state,
            }
        finally:
            randomness.restore(random_state)  # the program may yet go on from here

    def _checksums(self) -> dict[str, object]:
        """What only a resumed run has, such as the program's own checkpoint that it has read, may differ next time."""
        own = self.snapshot.checksums()
        if self._compared is None:
            return own
        return {name: it for name, it in own.items() if name in self._compared or name.endswith(":Bulk")}

    def restore(self, state: dict[str, Any], calls: Mapping[str, Aspect] | None = None) -> list[str]:
        """Returns the paths of the saved objects that this run does not have."""
        for path in state["live_workers"]:
            if path in self.snapshot.objects:
                loaders.set_workers(self.snapshot.objects[path], live=True)
        created = {creation.path for creation in self.startup.files.creations}
        self._second_outputs += first_values.restore_paths(self.snapshot, state["first_values"], created)
        namespaces.change_environment(state.get("environment", {}))
        assert self.checkpoint
        self.checkpoint.begin_again()
        try:
            late = {**(calls or {}), **namespaces.of_modules(state.get("late_modules", []))}
            missing = self.snapshot.restore(state["changes"], late, self.checkpoint, is_same_job=_is_same_job(state))
        except Exception as error:  # this run has built other objects than the first, in any way
            traceback.print_exc()
            self.stop(f"the saved state does not fit this run's objects ({type(error).__name__}, see above)")
        randomness.restore(state["random"])
        return missing

    def stop(self, cause: str) -> NoReturn:
        """The launcher of a distributed training ends the other ranks when this one fails."""
        self.startup.end_replay()
        job._stop(cause)

    def finish_resuming(
        self, state: dict[str, Any], missing: Collection[str], *, has_same_data: bool, problem: str = ""
    ) -> None:
        """Puts the files back. All ranks stop if any is not the continuation that it should be."""
        lost_files = self.startup.end_replay()
        found = {
            "this run has no object for the saved": [f"`{self.snapshot.readable(path)}`" for path in missing],
            "a file that it wrote before is missing:": lost_files,
            "its output is split, because the lines before the loop have now created": self._second_outputs,
        }
        if _is_same_job(state):
            different = [*self._other_settings(state), *self._other_content(state)]
            found["the lines before the loop have computed another"] = [
                f"`{self.snapshot.readable(it)}`" for it in different
            ]
        else:  # a new job may have other data and settings on purpose, unless it has the same arguments
            found = {text: names for text, names in found.items() if names is not lost_files}
            has_same_data = has_same_data or state.get("first_values", {}).get("arguments") != sys.argv[1:]
        problems = [problem, *(f"{text} {', '.join(names[:3])}" for text, names in found.items() if names)]
        if not has_same_data:
            problems.append("the loader does not repeat the batches of the interrupted epoch")
        causes = [it for it in ranks.from_each(next(filter(None, problems), "")) if it]
        if causes:
            job._stop(causes[0])
        if "checksums" in state:
            self._compared = set(state["checksums"])
        self._release_checkpoint()

    def _other_settings(self, state: dict[str, Any]) -> list[str]:
        if self.startup.files.has_read_its_output:  # it has loaded its own checkpoint, whose values ours has replaced
            return []
        return [path for path, value in state.get("settings", {}).items() if self._settings.get(path, value) != value]

    def _other_content(self, state: dict[str, Any]) -> list[str]:
        first, different = state.get("checksums", {}), []
        for name, checksum in self.snapshot.checksums().items():
            if first.get(name, checksum) == checksum or self.snapshot.is_overwritten(name):
                continue
            if state["format"] == 2 and not _differs_in_format_2(self.snapshot.owner_of(name), first[name]):
                continue
            different.append(name.rpartition(":")[0])
        return different

    def _release_checkpoint(self) -> None:
        """The peak that the job reports is to be its training's."""
        if self.checkpoint:
            self.checkpoint.close()
            self.checkpoint = None
        self.snapshot.drop_copies()
        gc.collect()
        if uses_cuda():
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def is_asked_to_save(self) -> bool:
        """All ranks get the same answer."""
        if not self.has_worked:
            return False
        wanted = _NO_SAVE
        if not self.is_pinned and job.save_requested():
            wanted = _SAVE_AND_EXIT
        elif not self.is_pinned and job._session and job._session.is_checkpoint_due:
            wanted = _SAVE_AND_GO_ON
        self._wanted, self._asked_s = ranks.highest(wanted), time.monotonic()
        return self._wanted != _NO_SAVE

    @property
    def is_asked_to_exit(self) -> bool:
        return self._wanted == _SAVE_AND_EXIT

    def _try_capture(self, capture: _Capture) -> dict[str, Any] | None:
        """None if any rank cannot be saved. The job is then pinned."""
        state = None
        with self._pinning_on_failure():
            state = capture()
        if ranks.on_any(self.is_pinned):
            self.pin("another rank cannot be saved")
            return None
        return state

    def save(self, decisive: Path, capture: _Capture, write: _Write) -> None:
        """Exits, if that was asked for. If any rank then cannot save, all ranks train on."""
        if not self.is_asked_to_exit:
            self._save_and_go_on(decisive, capture, write)
            return
        state = self._try_capture(capture)
        if state is None:
            return
        if job._session:
            job._session.check_allocations()
        try:
            self._write_on_every_rank(write, state)
        except Exception as error:
            self._go_on_after(error)
            return
        job.save_and_exit(self.write_digest)
        self._is_pinned = True

    def _go_on_after(self, error: Exception) -> None:
        """The last checkpoint is intact, so the job is pinned only if the wrapper will not ask for another."""
        if job._session:
            job._session.flag = False
        if _requests.ask("save_failed", cause=type(error).__name__) == b"noted":
            self._tell_of_failure(error)
        else:
            traceback.print_exc()
            self.pin(f"its save failed ({type(error).__name__})")

    def _tell_of_failure(self, error: Exception) -> None:
        if not self._has_told_of_a_failure:
            say(f"a save has failed, and will be tried again later ({type(error).__name__}: {error})")
        self._has_told_of_a_failure = True

    def _write_on_every_rank(self, write: _Write, state: dict[str, Any]) -> None:
        failure = None
        try:
            write(state)
        except Exception as error:  # the other ranks must hear of it before it is raised
            failure = error
        has_failed = ranks.on_any(failure is not None)
        self.startup.after_checkpoint()
        if has_failed:
            raise failure or RuntimeError("another rank could not save")

    def _save_and_go_on(self, decisive: Path, capture: _Capture, write: _Write) -> None:
        """A write that fails, as on a full disk, costs only this save."""
        if job._session:
            job._session.is_checkpoint_due = False
        is_saved = False
        state = self._try_capture(capture) if self._may_go_on_from_here(decisive) else None
        if state is not None:
            try:
                self._write_on_every_rank(write, state)
                is_saved, self._has_told_of_a_failure = True, False
            except Exception as error:  # PyTorch reports a full disk as a RuntimeError
                self._tell_of_failure(error)
        if job._session:
            job._session.report()
        if ranks.own() == 0:
            topic, batches = "checkpointed" if is_saved else "not_checkpointed", getattr(job._session, "batches", 0)
            position = {"batches": batches, "spans_runs": True}
            keeping_s, self.startup.files.keeping_s = self.startup.files.keeping_s, 0.0
            _requests.ask(topic, position=position, seconds=time.monotonic() - self._asked_s + keeping_s)

    def _may_go_on_from_here(self, decisive: Path) -> bool:
        """Whether a later run could come back to this place, and take back what has been written since."""
        self.startup.files.look_for_other_writers()
        with contextlib.suppress(OSError):  # the write will report a full disk
            _leaving.flush_files()
        if ranks.on_any(self.is_pinned or bool(self.startup.files.shared_file())):
            return False
        path = _requests.name_of(str(decisive))
        return not ranks.on_any(ranks.own() == 0 and _requests.ask("may_checkpoint", path=path) == b"no")

    def write_digest(self, more: Iterable[tuple[str, object]] = ()) -> None:
        """For `slurm-miso rehearse`, which compares the state of two runs."""
        if path := os.environ.get("SLURM_MISO_STATE_DIGEST"):
            values = {name: digest(value) for name, value in (*self.snapshot.changed_values(), *more)}
            Path(f"{path}.{ranks.own()}" if ranks.own() else path).write_text(json.dumps(values))


def _to_an_available_device(storage: Any, location: str) -> Any:
    return None if torch.cuda.is_available() else storage  # None leaves it to PyTorch, which takes the saved device


def _slurm_run() -> tuple[str | None, str | None]:
    return os.environ.get("SLURM_JOB_ID"), os.environ.get("SLURM_RESTART_COUNT")


def _is_same_job(state: dict[str, Any]) -> bool:
    """A job that has lost its node may go on from a checkpoint that the wrapper never asked for."""
    (job_id, restarts), (saved_job_id, saved_restarts) = _slurm_run(), state.get("slurm_run", (None, None))
    return job._is_same_job() or (job_id is not None and job_id == saved_job_id and restarts != saved_restarts)


def _differs_in_format_2(owner: Any, first_checksum: object) -> bool:
    """That format had another checksum for tensors and for generators."""
    if isinstance(owner, torch.Tensor):
        return checksums.as_in_format_2(owner) != first_checksum
    return hidden.is_array(owner) and owner.flags.forc
