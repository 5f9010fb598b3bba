"""Checks that each start of a program continues the previous one: with the same source, and from where it saved."""

import glob
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.job import _folders
from slurm_miso.runner import sources
from slurm_miso.runner.journal import Journal
from slurm_miso.runner.log import say
from slurm_miso.runner.program import Program
from slurm_miso.runner.resume import Position, lost_progress
from slurm_miso.runner.sources import FileVersion, SourceWatch, version_of
from slurm_miso.runner.spec import Spec
from slurm_miso.spool.files import read_message, write_message

_CHECK_S = 5.0
_FLUSH_S = 5.0
_MAX_CHECKPOINT_FILES = 2000
_FILES_NAMED = 3


@dataclass(frozen=True)
class SaveRecord:
    position: Position | None
    directory: str  # its `job.checkpoint_dir()`
    files: dict[str, FileVersion]  # what the save wrote there, or to --saved-file
    created: list[str]  # those of the files that would not exist if we had never asked for a save


@dataclass(frozen=True)
class StageRecord:
    """What one stage's wrapper leaves for the next run's."""

    starts: int = 0
    last_save: SaveRecord | None = None
    digests: dict[str, str] = field(default_factory=dict)
    outputs: list[str] = field(default_factory=list)


class Continuity:
    def __init__(self, spec: Spec, journal: Journal, path: Path, script_files: Sequence[str] = ()) -> None:
        self._spec, self._journal, self._path = spec, journal, path
        self._record = self._stored = read_message(path, StageRecord, max_bytes=1 << 24) or StageRecord()
        self._named = [*sources.named_in(spec.command, spec.saved_file), *script_files]
        self._sources = SourceWatch(self._record.digests, self._record.outputs, self._on_edited_source_loaded)
        self._lost_because = self._stored_loss = journal.lost_progress()
        self._files_before_save: dict[str, FileVersion] | None = None
        self._awaits_resume = self._files_were_gone = self.has_just_lost_progress = False
        self.notices: deque[str] = deque()  # for `explain`, which anyone may read, so they name no directory
        self._wake, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_watching, daemon=True)

    def start(self) -> None:
        """The wrapper's signals must be blocked by now, or this thread would receive them."""
        self._thread.start()

    @property
    def pinned_because(self) -> str:
        if self._lost_because:
            return f"{self._lost_because}, so another restart could lose more work"
        if edited := self._sources.edited():
            names = ", ".join(Path(path).name for path in edited[:_FILES_NAMED])[:120]
            return f"{names} changed after the program loaded it, and a restart would use the new version"
        return ""

    def before_start(self) -> dict[str, str]:
        """Returns the variables that tell `slurm_miso.job` what to report."""
        last_save = self._record.last_save
        self._awaits_resume, self._files_before_save = self._record.starts > 0, None
        self._files_were_gone = bool(last_save and last_save.files and not any(map(version_of, last_save.files)))
        self.has_just_lost_progress = False
        self._record = replace(self._record, starts=self._record.starts + 1)
        self._sources.restart(self._named)
        self._wake.set()
        return {"SLURM_MISO_WATCHED": "\n".join(self._named), "SLURM_MISO_HAS_SAVED": "1" if last_save else ""}

    def note_loaded(self, path: str) -> None:
        self._sources.note_loaded(path)

    def note_written(self, path: str) -> None:
        self._sources.note_written(path)

    def check_sources(self) -> None:
        self._sources.check()

    def _on_edited_source_loaded(self, path: str) -> None:
        say(f"warning: {path} has changed since the program last ran, and this run uses the new version")
        self.notices.append(f"it resumed on an edited {Path(path).name}")

    def observe(self, program: Program) -> None:
        """Logs and checks a resume, as soon as the program has shown where it began."""
        if self._awaits_resume and program.status == 0 and not program.position:
            self._warn_of_skipped_training()
        if not (self._awaits_resume and program.has_shown_its_start):
            return
        self._awaits_resume = False
        last_save, resumed = self._record.last_save, program.start_position
        directory = self._checkpoint_dir(program)
        has_moved = bool(last_save and last_save.files and last_save.directory != directory)
        saved = last_save.position if last_save else None
        loss = lost_progress(saved, resumed, checkpoint_is_gone=self._files_were_gone or has_moved)
        source = program.resumed_from or self._spec.saved_file or (directory if Path(directory).is_dir() else "")
        if loss:
            place = f" It looked for its checkpoint in {source}." if source else ""
            say(f"warning: the job has lost progress: {loss}.{place} Keep checkpoints on a disk that all nodes share.")
            self._lost_because, self.has_just_lost_progress = self._lost_because or loss, True
            self.notices.append(f"it lost progress: {loss}")
            self._wake.set()
            return
        # A count that begins at 0 in each run says nothing about where the program is.
        batches = resumed.batches if resumed and (resumed.batches or not saved) else saved.batches if saved else None
        at = "" if batches is None else f" at batch {batches}"
        say(f"{'resumed' if last_save or batches else 'restarted'}{at}{f' from {source}' if source else ''}")

    def _warn_of_skipped_training(self) -> None:
        if (save := self._record.last_save) and save.position:
            self._awaits_resume = False
            loss = f"it saved at batch {save.position.batches}, but after the restart its command ended with no batch"
            say(f"warning: the job may be unfinished: {loss}. Does the command skip work whose output already exists?")
            self.notices.append(f"it may be unfinished: {loss}")

    def before_save(self, program: Program) -> None:
        if self._files_before_save is None or program.stalled_since_s is None:
            self._files_before_save = self._checkpoint_files(program)

    def after_save(self, program: Program) -> None:
        after, earlier = self._checkpoint_files(program), self._record.last_save
        before = after if self._files_before_save is None else self._files_before_save
        written = {path for path, version in after.items() if version != before.get(path)}
        ours = {path for path in earlier.created if before.get(path) == earlier.files[path]} if earlier else set()
        created = sorted((ours & after.keys()) | (written - before.keys()))
        files = {path: after[path] for path in (*written, *created)}
        save = SaveRecord(program.position, self._checkpoint_dir(program), files, created)
        self._record = replace(self._record, last_save=save)
        self._wake.set()

    def set_checkpoint_aside(self) -> None:
        """The training has finished, and the next program of the same command must not resume from its checkpoint.

        Only files that exist because of our saves are moved, so that program finds what it would have found anyway.
        """
        save = self._record.last_save
        if not save:
            return
        self._record = replace(self._record, last_save=None)
        aside = Path(f"{save.directory}.first-training")
        for path in map(Path, save.created):
            if path.is_relative_to(save.directory) and version_of(str(path)) == save.files[str(path)]:
                try:
                    aside.mkdir(mode=0o700, exist_ok=True)
                    os.renames(path, aside / path.relative_to(save.directory))
                    say(f"moved {path} to {aside}, so that the command's next program does not resume from it")
                except OSError as error:
                    say(f"warning: the command's next program may resume from the first one's {path}: {error.strerror}")

    def _checkpoint_dir(self, program: Program) -> str:
        return program.checkpoint_dir or str(_folders.of_program(_folders.own_run_id()) / self._spec.stage)

    def _checkpoint_files(self, program: Program) -> dict[str, FileVersion]:
        paths = [os.path.abspath(it) for it in glob.glob(self._spec.saved_file or "")]  # noqa: PTH100, PTH207
        with suppress(OSError):
            paths += map(str, islice(Path(self._checkpoint_dir(program)).rglob("*"), _MAX_CHECKPOINT_FILES))
        return {path: version for path in paths if path.isprintable() and (version := version_of(path))}

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(_FLUSH_S)

    def _keep_watching(self) -> None:
        while True:
            self._wake.wait(_CHECK_S)
            is_last = self._closing.is_set()
            self._wake.clear()
            with suppress(OSError, MisoError):  # the link reports trouble with the spool
                self._store()
            if is_last:
                return
            self._sources.check()

    def _store(self) -> None:
        digests, outputs = self._sources.record()
        record = replace(self._record, digests=digests, outputs=outputs)
        if record != self._stored:
            write_message(self._path, record, mode=0o600)
            self._stored = record
        if self._lost_because != self._stored_loss:
            self._journal.note_lost_progress(self._lost_because)
            self._stored_loss = self._lost_because
