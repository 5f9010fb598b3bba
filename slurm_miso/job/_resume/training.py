"""One training that can be resized: its checkpoint, the checks before a save, and the checks after a resume."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any, Callable, Collection, Iterable, Iterator, Mapping

import torch

from slurm_miso import job
from slurm_miso.job._resume import first_values, hazards, loaders, randomness, ranks, startup
from slurm_miso.job._resume.contents import Aspect
from slurm_miso.job._resume.digest import digest
from slurm_miso.job._resume.errors import NotResumable, say
from slurm_miso.job._resume.snapshot import ObjectSnapshot, readable

FORMAT = 2  # format 1 has no "format" key, and holds only what the program named


def claim() -> Training | None:
    """None outside the wrapper, and for any training after a program's first, which must not load the first's state."""
    observed = startup.observe()
    if not observed:
        return None
    obstacle = observed.take_directory()
    if obstacle:
        job.pin(obstacle)
        return None
    return Training(observed.directory, observed)


class Training:
    def __init__(self, directory: Path, observed: startup.Startup) -> None:
        self.directory, self.startup = directory, observed
        self.snapshot = ObjectSnapshot({})
        self.is_pinned = self.has_worked = False
        self._reopened: set[str] = set()
        self._second_outputs: list[str] = []
        self._first_checksums: dict[str, object] = {}

    def pin(self, reason: object) -> None:
        if not self.is_pinned:
            self.is_pinned = True
            job.pin(str(reason))

    def watch(self, roots: Mapping[str, object], **options: Any) -> None:
        """Takes the snapshot. Every run must call this at the same place, before it loads a checkpoint of ours."""
        with self._pinning_on_failure():
            self.snapshot = ObjectSnapshot(roots, **options)

    def end_startup(self) -> None:
        """The lines that every run repeats are over."""
        self.startup.begin_loop()
        self.note_open_files()
        with self._pinning_on_failure():
            hazards.check_startup(self.startup)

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
        """This rank's part of the checkpoint. The file is in a private directory, so it may hold any object."""
        if not path.exists():
            return None
        stored: dict[str, Any] = torch.load(path, weights_only=False, map_location=_to_an_available_device)
        if stored.get("format", 1) > FORMAT:
            sys.exit(f"slurm-miso: {path} is from a newer slurm-miso. Upgrade this one, or its vendored copy.")
        return {**stored["ranks"][ranks.own()], "format": FORMAT} if "format" in stored else stored

    def write(self, path: Path, state: dict[str, Any]) -> None:
        states = ranks.from_each(state)
        self.startup.store()
        if ranks.own() == 0:
            with job.atomic_path(path) as draft:
                torch.save({"format": FORMAT, "ranks": states}, draft)

    def capture(self, other_loaders: Iterable[object] = (), **options: Any) -> dict[str, Any]:
        """All that has changed since the snapshot. Raises NotResumable."""
        data_loaders = {path: it for path, it in self.snapshot.objects.items() if loaders.has_live_workers(it)}
        random_state = randomness.current()
        try:
            hazards.check_before_save(self.startup, self._reopened)
            loaders.check_workers([*data_loaders.values(), *other_loaders])
            return {
                "changes": self.snapshot.changes(**options),
                "checksums": self._first_checksums or self.snapshot.checksums(),
                "first_values": first_values.record(self.snapshot, self.startup.files),
                "live_workers": list(data_loaders),
                "random": random_state,
            }
        finally:
            randomness.restore(random_state)  # the program may yet go on from here

    def restore(self, state: dict[str, Any], namespaces: Mapping[str, Aspect] | None = None) -> list[str]:
        """Returns the paths of the saved objects that this run does not have."""
        for path in state["live_workers"]:
            if path in self.snapshot.objects:
                loaders.set_workers(self.snapshot.objects[path], live=True)
        created = {creation.path for creation in self.startup.files.creations}
        self._second_outputs += first_values.restore_paths(self.snapshot, state["first_values"], created)
        missing = self.snapshot.restore(state["changes"], namespaces)
        randomness.restore(state["random"])
        return missing

    def finish_resuming(self, state: dict[str, Any], missing: Collection[str], *, has_same_data: bool) -> None:
        """Puts the files back, and says loudly if this run is not the continuation that it should be."""
        lost_files = self.startup.end_replay()
        changed, self._first_checksums = self.snapshot.changed_names(), state.get("checksums", {})
        different = [
            name.rpartition(":")[0]
            for name, checksum in self.snapshot.checksums().items()
            if self._first_checksums.get(name, checksum) != checksum and name not in changed
        ]
        for problem, names in (
            ("the loader does not repeat the batches of the interrupted epoch", [] if has_same_data else [""]),
            ("this run has no object for the saved", list(map(readable, missing))),
            ("the lines before the loop have computed another", list(map(readable, different))),
            ("a file that it wrote before is missing:", lost_files),
            ("its output is split, because the lines before the loop have now created", self._second_outputs),
        ):
            if names:
                problem = f"{problem} {', '.join(names[:3])}".strip()
                say(f"WARNING: the result may differ from an undisturbed run's: {problem}")
                self.pin(f"it did not resume exactly: {problem}")

    def is_asked_to_save(self) -> bool:
        """All ranks get the same answer."""
        return self.has_worked and ranks.on_any(not self.is_pinned and job.save_requested())

    def try_capture(self, capture: Callable[[], dict[str, Any]]) -> dict[str, Any] | None:
        """None if any rank cannot be saved. The job is then pinned."""
        state = None
        with self._pinning_on_failure():
            state = capture()
        if ranks.on_any(self.is_pinned):
            self.pin("another rank cannot be saved")
            return None
        return state

    def save_and_exit(self, capture: Callable[[], dict[str, Any]], write: Callable[[dict[str, Any]], None]) -> None:
        """Returns if any rank cannot save. The job is then pinned, and all ranks train on."""
        state = self.try_capture(capture)
        if state is None:
            return

        def write_on_every_rank() -> None:
            try:
                write(state)
                self.write_digest()
            except Exception:
                ranks.on_any(True)
                raise
            if ranks.on_any(False):
                raise RuntimeError("another rank could not save")

        job.save_and_exit(write_on_every_rank)
        self.is_pinned = True

    def write_digest(self, more: Iterable[tuple[str, object]] = ()) -> None:
        """For `slurm-miso rehearse`, which compares the state of two runs."""
        if path := os.environ.get("SLURM_MISO_STATE_DIGEST"):
            values = {name: digest(value) for name, value in (*self.snapshot.changed_values(), *more)}
            Path(f"{path}.{ranks.own()}" if ranks.own() else path).write_text(json.dumps(values))


def _to_an_available_device(storage: Any, location: str) -> Any:
    return None if torch.cuda.is_available() else storage  # None leaves it to PyTorch, which takes the saved device
