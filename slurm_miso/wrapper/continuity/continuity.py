"""Sees that each start of a program continues the previous one: with the same inputs, and from where it saved.

What is known before a save pins the job. What shows only after a restart stops it.
"""

import glob
import os
import shutil
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.job import _folders
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.continuity import sources
from slurm_miso.wrapper.continuity.disks import Disks
from slurm_miso.wrapper.continuity.inputs import MOST_INPUTS, Input, Inputs, is_code
from slurm_miso.wrapper.continuity.resume import Position, lost_progress
from slurm_miso.wrapper.continuity.sources import FileVersion, version_of
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.program.program import Program
from slurm_miso.wrapper.program.spec import Spec

_CHECK_S = 5.0
_MAX_CHECKPOINT_FILES = 2000
_FILES_NAMED = 3
_MOVED = "a link to its directory or its script leads elsewhere than when it started"


@dataclass(frozen=True)
class SaveRecord:
    position: Position | None
    directory: str  # its `job.checkpoint_dir()`, or its adapter's
    files: dict[str, FileVersion]  # what the save wrote there, or to --saved-file
    created: list[str]  # those of the files that would not exist if we had never asked for a save
    is_adapters: bool = False
    was_preempted: bool = False
    has_been_resumed: bool = False  # after that, the program may replace it with later checkpoints of its own
    went_on: bool = False  # the program did not exit, so a run that resumes from here does some work again

    def is_gone(self) -> bool:
        return bool(self.files) and not self.has_been_resumed and not any(map(version_of, self.files))


@dataclass(frozen=True)
class StageRecord:
    """What one stage's wrapper leaves for the next run's. It has inputs only once a restart of our making is near."""

    starts: int = 0
    last_save: SaveRecord | None = None
    digests: dict[str, str] = field(default_factory=dict)  # how version 1 first recorded its inputs, with `outputs`
    outputs: list[str] = field(default_factory=list)
    inputs: dict[str, Input] = field(default_factory=dict)
    command: tuple[str, ...] = ()
    places: list[str] = field(default_factory=list)  # where its directory and the files of its command really are
    has_failed: bool = False  # the program's last start ended with an error of its own

    def all_inputs(self) -> dict[str, Input]:
        digested = {path: Input(digest=it) for path, it in self.digests.items() if path not in self.outputs}
        return self.inputs or (digested if self.last_save else {})


def _names(paths: Sequence[str]) -> str:
    """For `explain`, which anyone may read, so they name no directory."""
    return ", ".join(Path(path).name for path in paths[:_FILES_NAMED])[:100]


class Continuity:
    def __init__(self, spec: Spec, journal: Journal, path: Path, script_files: Sequence[str] = ()) -> None:
        """`script_files` are those that the batch script sources or starts."""
        self._spec, self._journal, self._path, self._script_files = spec, journal, path, script_files
        self._record = read_message(path, StageRecord, max_bytes=1 << 27) or StageRecord()
        self._disks = Disks(journal.spool.root if journal.spool else journal.directory, _folders.work_dir(), os.environ)
        by_its_links = os.environ.get("PWD", "")
        is_current = Path(by_its_links).is_dir() and Path(by_its_links).samefile(".")
        self._directory = by_its_links if is_current else "."
        self.inputs = Inputs(journal.directory, {})
        self._storing = threading.Lock()
        self._files_before_save: dict[str, FileVersion] | None = None
        self._edited_before_save: list[str] = []
        self._lost_inputs: list[str] = []
        self._checked_s = 0.0
        self._written_in_loop: dict[str, str] = {}  # a file of each folder
        self._appended = ""
        self._obstacle = ""
        self._first_places = self._places()
        self._awaits_resume = self._is_python = False
        self.stopped_because = ""

    @property
    def has_saved(self) -> bool:
        return self._record.last_save is not None

    @property
    def adapters_folder(self) -> str:
        """Empty unless an adapter's checkpoint awaits the next start."""
        save = self._record.last_save
        return save.directory if save and save.is_adapters and not save.is_gone() else ""

    @property
    def pinned_because(self) -> str:
        if self._lost_inputs:
            return f"{_names(self._lost_inputs)} changed after the job read it, and a restart would use the new version"
        if self.inputs.is_overfull:
            return f"it reads over {MOST_INPUTS:,} files before its loop, too many to check (read them in the loop)"
        return self._obstacle

    def before_start(self) -> dict[str, str]:
        """Returns the variables that tell `slurm_miso.job` what to report. It may set `stopped_because`."""
        last_save = self._record.last_save
        is_gone = bool(last_save and last_save.is_gone())
        if last_save and (last_save.was_preempted or last_save.went_on) and is_gone:
            self.forget()  # without us, the job would have started again from its beginning too
        elif is_gone:
            self.stopped_because = "the checkpoint that it saved is gone"
        self._awaits_resume, self._files_before_save = self._record.starts > 0, None
        self._record = replace(self._record, starts=self._record.starts + 1)
        self.inputs = Inputs(self._journal.directory, self._record.all_inputs())
        if self.inputs.is_first_start:
            self.inputs.note_named([*self._script_files, *sources.named_in(self._spec.command, self._spec.saved_file)])
        else:
            self.stopped_because = self.stopped_because or self._difference_from_first_start()
        self._record = replace(self._record, has_failed=False)
        self._try_to_write_record()
        return {"SLURM_MISO_WATCHED": self.inputs.variable(), "SLURM_MISO_HAS_SAVED": "1" if self.has_saved else ""}

    def _difference_from_first_start(self) -> str:
        if self._record.command not in ((), self._command()) and not self._spec.rerunnable:
            return "its command line is not the first run's"
        if self._record.places not in ([], self._places()) and not self._spec.rerunnable:
            return _MOVED
        edited = self.inputs.edited(is_adapted=True)
        lost = self.inputs.lost(edited)
        if self._spec.rerunnable:  # its owner has vouched that the script copies these to the node again
            lost = [path for path in lost if self._is_shared(path)]
        if lost:
            return f"{_names(lost)} changed or was removed while the job waited"
        code = list(filter(is_code, edited))
        if code and self._record.has_failed:
            return f"it failed and {_names(code)} was then edited, but a requeued job keeps its code (submit a new job)"
        if code:
            say(f"{_names(code)} has been edited. The job keeps the version that it began with; a new job would not.")
        return ""

    def _command(self) -> tuple[str, ...]:
        return tuple(map(ascii, self._spec.command))

    def _places(self) -> list[str]:
        """A link such as `current` may be pointed at the next version of the code."""
        code = filter(is_code, sources.named_in(self._spec.command))
        return [ascii(os.path.realpath(path)) for path in (self._directory, *code)]

    def _is_shared(self, path: str) -> bool:
        return self._disks.is_shared(path)

    def note_read(self, path: str, version: tuple[int, int] | None, *, may_keep: bool) -> None:
        """The shell would read an edited script file in spite of any copy."""
        if may_keep and self.inputs.is_first_start and not self._is_python:
            self._is_python = True
            self.inputs.forget_named_text(apart_from=self._script_files)
        if not self.inputs.note_read(path, version, may_keep=may_keep and path not in self._script_files):
            self.stopped_because = f"{_names([path])} has changed since the first run, and there is no copy of it"

    def note_written(self, path: str, *, appends: bool, is_in_loop: bool) -> None:
        self.inputs.note_written(path, is_in_loop=is_in_loop)
        if is_in_loop and not self._is_shared(path):
            self._written_in_loop[str(Path(path).parent)] = path
        if appends and not path.endswith(".log"):
            self._appended = path

    def check_before_save(self, program: Program) -> None:
        """Sets `pinned_because`. If that stays empty, all that the next start needs of us is stored."""
        self._edited_before_save = self.inputs.edited(is_adapted=program.is_adapted)
        self._lost_inputs, self._checked_s = self.inputs.lost(self._edited_before_save), time.monotonic()
        self._obstacle = _MOVED if self._places() != self._first_places else self._disk_obstacle(program)
        if not self.pinned_because:
            try:
                self._store_inputs(program)
            except (OSError, MisoError):
                self._obstacle = "the copies of its inputs could not be written to the spool"

    def _disk_obstacle(self, program: Program) -> str:
        uses_its_folder = program.checkpoint_dir or not self._spec.saved_file
        checkpoint = self._checkpoint_dir(program) if uses_its_folder else os.path.abspath(self._spec.saved_file or "")  # noqa: PTH100
        if not self._is_shared(checkpoint):
            return "its checkpoint is on a disk that its next run may lack (set SLURM_MISO_CHECKPOINTS to a shared one)"
        if written := [path for path in self._written_in_loop.copy().values() if os.path.lexists(path)]:
            return f"it writes {_names(written)} to a disk that its next run may lack (write to a shared one)"
        return ""

    def _store_inputs(self, program: Program) -> None:
        with self._storing:
            inputs = self.inputs.store(is_adapted=program.is_adapted, is_shared=self._is_shared)
            self._record = replace(self._record, inputs=inputs, digests={}, outputs=[])
            self._record = replace(self._record, command=self._command(), places=self._first_places)
            write_message(self._path, self._record, mode=0o600)

    def _try_to_write_record(self) -> None:
        with self._storing, suppress(OSError, MisoError):  # the link reports trouble with the spool
            write_message(self._path, self._record, mode=0o600)

    def observe(self, program: Program) -> None:
        """Logs and checks a resume, as soon as the program has shown where it began."""
        if self._lost_inputs and time.monotonic() > self._checked_s + _CHECK_S:  # an edit may have been undone
            self._lost_inputs, self._checked_s = self.inputs.lost(self._lost_inputs), time.monotonic()
        if self._obstacle == _MOVED and self._places() == self._first_places:
            self._obstacle = ""
        if not self._awaits_resume or self.stopped_because:
            return
        last_save = self._record.last_save
        if program.status == 0 and not program.position and last_save and last_save.position:
            self.stopped_because = (
                f"it saved at batch {last_save.position.batches}, but after the restart it ended without training. "
                "Does it skip work whose output exists?"
            )
        elif program.has_shown_its_start:
            self._awaits_resume = False
            self.check_start(program.start_position, self._checkpoint_dir(program))
            if not self.stopped_because:
                self._log_resume(program)
                self._record = replace(self._record, last_save=last_save and replace(last_save, has_been_resumed=True))
                self._try_to_write_record()

    def check_start(self, resumed: Position | None, directory: str) -> None:
        """Sets `stopped_because` if the program is about to do work again."""
        if save := self._record.last_save:
            has_moved = bool(save.files and directory and save.directory != directory)
            loss = lost_progress(save.position, resumed, checkpoint_is_gone=has_moved)
            self.stopped_because = self.stopped_because or loss

    def _log_resume(self, program: Program) -> None:
        last_save, resumed, directory = self._record.last_save, program.start_position, self._checkpoint_dir(program)
        source = program.resumed_from or self._spec.saved_file or (directory if Path(directory).is_dir() else "")
        batches = resumed.batches if resumed else None
        if not batches and last_save and last_save.position:  # it counts from 0 in each run
            batches = last_save.position.batches
        at = "" if batches is None else f" at batch {batches}"
        say(f"{'resumed' if last_save or batches else 'restarted'}{at}{f' from {source}' if source else ''}")

    def before_save(self, program: Program) -> None:
        if self._files_before_save is None or program.stalled_since_s is None:
            self._files_before_save = self._checkpoint_files(program)

    def after_save(self, program: Program, *, was_preempted: bool) -> None:
        after, earlier = self._checkpoint_files(program), self._record.last_save
        before = after if self._files_before_save is None else self._files_before_save
        written = {path for path, version in after.items() if version != before.get(path)}
        ours = {path for path in earlier.created if before.get(path) == earlier.files[path]} if earlier else set()
        created = sorted((ours & after.keys()) | (written - before.keys()))
        files = {path: after[path] for path in (*written, *created)}
        directory = self._checkpoint_dir(program)
        save = SaveRecord(program.position, directory, files, created, program.is_adapted, was_preempted)
        self._record = replace(self._record, last_save=save)
        if not program.is_adapted:  # what has changed during a save of the program's own is part of its checkpoint
            changed = set(self.inputs.edited(is_adapted=False)) - {*self._edited_before_save, *self._script_files}
            self.inputs.disregard(path for path in changed if not is_code(path))
        with suppress(OSError, MisoError):  # the link reports trouble with the spool
            self._store_inputs(program)

    def after_checkpoint(self, program: Program, position: Position | None, decisive: str) -> None:
        """An adapter has saved, and its program goes on. `decisive` is the file that makes the checkpoint count."""
        files = {decisive: version} if decisive.isprintable() and (version := version_of(decisive)) else {}
        save = SaveRecord(position, self._checkpoint_dir(program), files, [], is_adapters=True, went_on=True)
        self._record = replace(self._record, last_save=save)
        self._try_to_write_record()

    def after_failure(self) -> None:
        self._record = replace(self._record, has_failed=True)
        self._try_to_write_record()

    def has_unused_checkpoint(self, program: Program) -> bool:
        """Whether the program has saved only as it went, and has never had to resume."""
        save = self._record.last_save
        return bool(save and save.went_on and not program.resumed_from)

    def discard_checkpoint(self) -> None:
        folder = Path(self.adapters_folder)
        self.forget()
        if _folders.records() in folder.parents:  # any other folder holds the program's own files too
            shutil.rmtree(folder, ignore_errors=True)

    def obstacle_to_restart(self, program: Program) -> str:
        """For a program that has run out of GPU memory, and would go back to its last checkpoint or its beginning."""
        self.check_before_save(program)
        has_checkpoint = self.has_saved or (program.has_declared_a_save and not program.is_adapted)
        if self._appended and not has_checkpoint:
            return f"a restart from its beginning would append to {_names([self._appended])} again"
        return self.pinned_because

    def forget(self) -> None:
        """The program has a newer checkpoint of its own and requeues itself, so its next start is a first one."""
        save = self._record.last_save
        if save and save.is_adapters:
            for path in save.files:
                Path(path).unlink(missing_ok=True)
        self._record = StageRecord(self._record.starts)
        self._try_to_write_record()

    def set_checkpoint_aside(self) -> None:
        """The training has finished, and the next program of the same command must not resume from its checkpoint.

        Only files that exist because of our saves are moved, so that program finds what it would have found anyway.
        """
        save = self._record.last_save
        if not save:
            return
        self._record = replace(self._record, last_save=None)
        self._try_to_write_record()
        aside = Path(f"{save.directory}.first-training")
        for path in map(Path, save.created):
            if path.is_relative_to(save.directory) and version_of(str(path)) == save.files[str(path)]:
                try:
                    aside.mkdir(mode=0o700, exist_ok=True)
                    os.renames(path, aside / path.relative_to(save.directory))
                    say(f"moved {path} to {aside}, so that the command's next program does not resume from it")
                except OSError:
                    self.stopped_because = f"its next program would resume from the first one's {path.name}"

    def _checkpoint_dir(self, program: Program) -> str:
        return program.checkpoint_dir or str(_folders.of_program(_folders.own_run_id()) / self._spec.stage)

    def _checkpoint_files(self, program: Program) -> dict[str, FileVersion]:
        paths = [os.path.abspath(it) for it in glob.glob(self._spec.saved_file or "")]  # noqa: PTH100, PTH207
        with suppress(OSError):
            paths += map(str, islice(Path(self._checkpoint_dir(program)).rglob("*"), _MAX_CHECKPOINT_FILES))
        return {path: version for path in paths if path.isprintable() and (version := version_of(path))}
