"""Says when the program is to save, so that the job outlasts a crash and its time limit. The supervisor acts on it."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.job import _disk, _slurm_step
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.continuity.redirects import Redirects
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.outlasting import outlook, timing
from slurm_miso.wrapper.outlasting.limit_watch import LimitWatch
from slurm_miso.wrapper.outlasting.output_files import OutputFiles
from slurm_miso.wrapper.outlasting.periods import Periods
from slurm_miso.wrapper.outlasting.timing import SaveTimes
from slurm_miso.wrapper.program.program import THROUGH_SRUN_S, Program
from slurm_miso.wrapper.program.spec import Spec

_LAST_CALL_S = 4.0
_AFTER_FAILURE_S = 5.0
_OVERRUN_S = 75.0  # Slurm acts on a limit within 30 s. A job that is still running after this has an OverTimeLimit.
_EXTENSION_S = 30.0  # limits are whole minutes
_AFTER_OWN_WARNING_S = 25.0  # Slurm's --signal comes a minute before the limit, or earlier
_SIGNAL_LEAD_S = 180.0  # a save on Slurm's --signal within this time of the limit is meant for the limit


class Due(Enum):
    NOTHING = auto()
    CHECKPOINT = auto()  # the program saves and goes on
    RESTART = auto()  # it saves and exits, and is started again at once
    STOP = auto()  # it saves and exits, because its time is up


class Keeper:
    def __init__(self, spec: Spec, journal: Journal, marker: Path, redirects: Redirects, *, in_slurm: bool) -> None:
        """`marker` names the stage's files in the journal."""
        self._spec, self._journal, self._slurm = spec, journal, OwnJobClient()
        self._watch = LimitWatch(self._slurm) if in_slurm else None
        self._periods = Periods(journal, spec.periods)
        marks = marker.with_name(f"printed.{marker.name}")
        self._output = OutputFiles(journal, marks, redirects, self._slurm.logs_append)
        self._times_path = marker.with_name(f"saves.{marker.name}")
        self._times = read_message(self._times_path, SaveTimes, max_bytes=4096) or SaveTimes()
        self._saved_s: float | None = None  # when this start last saved, or began to work
        self._asked_s: float | None = None  # for a checkpoint that is still to come
        self._acted_for_end_s = -math.inf  # the end of the time limit for which it has been asked to save
        self._is_for_limit = self._has_told = self._has_told_of_file = self._has_warned = False
        self._has_told_of_pin = self._has_told_of_missed_save = False
        self._flushed_s = self._retry_s = 0.0
        self.is_continuing = False
        self.on_left_for_later: Callable[[], None] = lambda: None

    def close(self) -> None:
        if self._watch:
            self._watch.close()

    @contextmanager
    def _despite_the_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, MisoError) as error:
            if not self._has_warned:
                self._has_warned = True
                say(f"cannot keep the job's records, so its log may not be whole after a requeue: {error}")

    # What is due

    def _left_s(self) -> float | None:
        return self._watch.left_s() if self._watch else None

    @property
    def limit_s(self) -> float | None:
        return self._watch.latest.limit_s if self._watch and self._watch.latest else None

    def _end_s(self) -> float:
        left_s = self._left_s()
        return math.inf if left_s is None else time.monotonic() + left_s

    def _obstacle(self) -> str:
        latest = self._watch.latest if self._watch else None
        return self._periods.obstacle(may_requeue=not latest or latest.may_requeue)

    @property
    def would_continue(self) -> bool:
        return bool(self._periods.wanted) and not self._obstacle()

    def due(self, program: Program) -> Due:
        """For a program that can save."""
        if time.monotonic() < self._retry_s:
            return Due.NOTHING
        if self._saved_s is None and (program.meter.is_working or program.meter.first is None):
            self._saved_s = time.monotonic()
        if (for_limit := self._due_for_limit(program)) is not Due.NOTHING:
            return for_limit
        if self._asked_s is not None or self._saved_s is None:
            return Due.NOTHING
        if time.monotonic() < self._saved_s + self._interval_s(program):
            return Due.NOTHING
        return Due.CHECKPOINT if program.can_go_back else Due.RESTART

    def _interval_s(self, program: Program) -> float:
        wanted_s = self._spec.save_every_s
        if not program.can_go_back:  # a restart is too much to impose, and no help to an adapter that cannot go back
            return wanted_s if wanted_s and not program.is_adapted else math.inf
        if wanted_s != math.inf and (wanted_s or self._periods.wanted) and not self._times.saves_s:
            return 0.0  # its owner counts on a checkpoint
        return wanted_s or timing.default_interval_s(self._times, program.peak_mib, self.limit_s)

    def _due_for_limit(self, program: Program) -> Due:
        left_s = self._left_s()
        if left_s is None or left_s < -_EXTENSION_S:
            return Due.NOTHING
        lead_s = timing.lead_s(self._times.with_wait(program.meter.longest_s), self.limit_s or math.inf)
        if left_s > lead_s:
            return Due.NOTHING
        if self.would_continue:
            return Due.STOP
        if program.can_go_back:  # it may yet finish, as it would have without us
            return Due.CHECKPOINT if self._end_s() > self._acted_for_end_s + _EXTENSION_S else Due.NOTHING
        if left_s > _AFTER_OWN_WARNING_S and any(map(program.has_its_own_use_for, (signal.SIGUSR1, signal.SIGUSR2))):
            return Due.NOTHING  # it may requeue itself, as submitit's programs do
        return Due.NOTHING if program.seconds_to_finish() < left_s else Due.STOP

    def note_asked(self, due: Due, program: Program) -> None:
        self._is_for_limit = self._due_for_limit(program) is not Due.NOTHING
        if self._is_for_limit:
            self._acted_for_end_s = self._end_s()
        if due is Due.CHECKPOINT:
            self._asked_s = self._asked_s or time.monotonic()
        else:
            self._saved_s = None

    def is_last_call(self) -> bool:
        """The job is to be continued, and can wait no longer for a save."""
        left_s = self._left_s()
        return self.would_continue and left_s is not None and -_EXTENSION_S < left_s < _LAST_CALL_S

    def is_job_ending(self) -> bool:
        """Whether Slurm has begun to end or requeue the job. This asks Slurm, and no answer counts as yes."""
        with suppress(MisoError):
            return bool(self._watch) and not self._slurm.time_limit()
        return True

    def has_progressed(self) -> bool:
        with suppress(OSError):
            return self._journal.has_progressed()
        return False

    def takes_save_for_limit(self) -> bool:
        """For a save that a signal from outside has caused."""
        left_s = self._left_s()
        if not (self.would_continue and left_s is not None and left_s < _SIGNAL_LEAD_S):
            return False
        self._acted_for_end_s = self._end_s()
        return True

    def has_more_time(self) -> bool:
        """Whether the limit for which the program was stopped has been extended, or is not enforced."""
        left_s = self._left_s()
        if self.is_continuing:
            return False
        return left_s is None or left_s < -_OVERRUN_S or self._end_s() > self._acted_for_end_s + _EXTENSION_S

    # What has happened

    def before_first_start(self, *, goes_back: bool) -> None:
        if self._watch:
            self._watch.start()
        if self._journal.run:
            with self._despite_the_disk():
                self._output.restore(goes_back=goes_back)

    def before_start(self, adapters_folder: str) -> None:
        """`adapters_folder` holds the checkpoint from which the program is to resume, if an adapter wrote that."""
        self._saved_s = self._asked_s = None
        if adapters_folder:
            with self._despite_the_disk():
                self._output.before_resuming(adapters_folder)

    def before_checkpoint(self, program: Program, decisive: Path) -> None:
        program.await_output()
        with self._despite_the_disk():
            self._output.before_checkpoint(decisive)
            self._flush_journal()

    def after_checkpoint(self, batches: int | None, save_s: float, program: Program) -> None:
        """`batches` is None if the program has not saved after all. Nobody has asked for the Trainer's own saves."""
        asked_s, self._asked_s, self._saved_s = self._asked_s, None, time.monotonic()
        if asked_s is not None:
            waited_s = max(program.meter.longest_s, time.monotonic() - asked_s - save_s)
            self._times = self._times.with_save(save_s).with_wait(waited_s)
        if batches is None:
            return
        self._store(has_progressed=True)
        if self._is_for_limit and not self.would_continue:
            self._is_for_limit = False
            say(f"saved at batch {batches}, because its time limit is near. It runs on until then.")
            self._tell_how_to_go_on(self._obstacle())

    def after_failed_save(self) -> None:
        """The program was to save and exit, but goes on."""
        self._saved_s, self._retry_s = time.monotonic(), time.monotonic() + _AFTER_FAILURE_S

    def after_exit(self, program: Program, save_s: float | None) -> None:
        """The program has saved and exited."""
        if save_s is not None and not (program.is_adapted and self._times.saves_s):  # that includes its wait
            self._times = self._times.with_save(save_s)
        start, end = program.start_position, program.position
        with self._despite_the_disk():
            self._output.after_exit()
        self._store(has_progressed=not (start and end) or start.batches != end.batches)
        self.keep_output()

    def keep_output(self) -> None:
        if _slurm_step.is_in_step(os.environ):
            time.sleep(THROUGH_SRUN_S)
        with self._despite_the_disk():
            self._output.keep()
            self._flush_journal()

    def after_finish(self) -> None:
        """The program has finished, and its checkpoint has been removed."""
        with self._despite_the_disk():
            self._output.discard()

    def _store(self, *, has_progressed: bool) -> None:
        with self._despite_the_disk():
            if has_progressed:
                self._journal.note_progress()
            write_message(self._times_path, self._times, mode=0o600)

    def _flush_journal(self) -> None:
        """A checkpoint that outlasts a power cut needs the copies of its inputs to do so too."""
        since_s, directory = self._flushed_s, self._journal.directory
        for path in (*directory.iterdir(), directory):
            with suppress(FileNotFoundError):
                if (changed_s := path.stat().st_mtime) >= since_s:
                    _disk.flush(path)
                    self._flushed_s = max(self._flushed_s, changed_s)

    def at_limit(self, stopped: str, pinned_because: str) -> str:
        """Requeues the job, or leaves it for Slurm to end. Returns what the log has been told."""
        obstacle = self._obstacle() or pinned_because
        if not obstacle and not self.has_progressed():
            obstacle = "it has made no progress in this period"
        if self._periods.wanted and not obstacle:
            number = self._periods.allowed - self._periods.left + 2
            text = f"{stopped}. The job is requeued for period {number} of at most {self._periods.allowed + 1}"
            say(f"{text}.")
            self.keep_output()
            try:
                self._periods.begin_next(self._slurm, (self._left_s() or 0.0) - _LAST_CALL_S)
                self.is_continuing = True
                return text
            except OSError as error:
                obstacle = f"its periods cannot be counted ({error.strerror})"
        say(f"{stopped}. The wrapper now waits for Slurm to end the job.")
        self._tell_how_to_go_on(obstacle)
        return stopped

    def _tell_how_to_go_on(self, obstacle: str) -> None:
        if self._periods.wanted:
            say(f"the job is not continued: {obstacle}")
        self.on_left_for_later()

    def tell_of_missed_save(self) -> None:
        if not self._has_told_of_missed_save:
            self._has_told_of_missed_save = True
            say(outlook.MISSED_SAVE)

    def tell_outlook(self, program: Program, *, can_save: bool, is_pinned: bool) -> None:
        """As soon as it is known what the job will survive, and again if that changes."""
        if not (self._watch and self._watch.latest):
            return
        if is_pinned and not self._has_told_of_pin:
            self._has_told, self._has_told_of_pin = False, True
            say(outlook.PINNED)
        elif can_save and not self._has_told:
            self._has_told, self._has_told_of_pin, self._has_told_of_file = True, False, bool(program.shared_file)
            say(self._outlook(program))
        elif can_save and program.shared_file and not self._has_told_of_file:
            self._has_told_of_file = True
            say(outlook.of_crash(self._spec, is_adapted=True, shared_file=program.shared_file, repeats_in=""))

    def _outlook(self, program: Program) -> str:
        repeats_in = ""
        if program.can_go_back:
            with self._despite_the_disk():
                repeats_in = self._output.where_lines_may_repeat()
        crash = outlook.of_crash(
            self._spec, is_adapted=program.is_adapted, shared_file=program.shared_file, repeats_in=repeats_in
        )
        return f"{crash} {outlook.of_limit(self._periods, self._obstacle())}" if self.limit_s else crash
