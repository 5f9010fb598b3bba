"""Gives the lines before the loop the names that the first run made from the clock, so that a run has one folder.

A formatted time is always repeated. A reading of the clock is repeated only if it has gone into a name or a seed,
because most are for stopwatches.
"""

from __future__ import annotations

import calendar
import collections
import datetime
import functools
import re
import sys
import time
from pathlib import Path, PurePath
from types import FrameType
from typing import Any, Callable, Iterable, Iterator, Tuple

from slurm_miso.job._interception import ClassMethodInterception, Interception
from slurm_miso.job._resume.imports import after_import, is_user_file

_Place = Tuple[str, str, str]  # the function that is called, and the file and function that call it
_MOST_AT_ONE_PLACE = 100
_MOST_NAMES = 2000  # a name after these is not repeated, and `hazards` pins the job for it
NAMING_PACKAGES = ("hydra", "omegaconf", "timm", "ultralytics", "mmengine", "stable_baselines3")


class ClockNames:
    def __init__(self, record: dict[_Place, list[Any]] | None) -> None:
        """`record` is what `record()` returned in the first run."""
        self._is_recording = record is None
        self._answers: dict[_Place, list[Any]] = record or {}
        self._calls: collections.Counter[_Place] = collections.Counter()
        self._formats_data: set[_Place] = set()
        self._variables: list[str] = []
        self._now, self._local_time = time.time, time.localtime
        self._started_s = time.time()
        self._interceptions: list[Interception | ClassMethodInterception] = [
            ClassMethodInterception(datetime.datetime, "now", self._read),
            ClassMethodInterception(datetime.datetime, "utcnow", self._read),
            Interception(time, "localtime", self._read),
            Interception(time, "time", self._read),
            Interception(time, "time_ns", self._read),
            Interception(time, "strftime", self._format),  # datetime's formatting ends up here too
        ]
        after_import("uuid", self._intercept_uuid)

    def _intercept_uuid(self, module: Any) -> None:
        if self._interceptions:
            self._interceptions.append(Interception(module, "uuid4", self._read))

    def end(self) -> None:
        if self._interceptions and self._is_recording:
            self._variables = list(_names_and_seeds(sys._getframe()))
        while self._interceptions:
            self._interceptions.pop().end()

    def record(self, paths: Iterable[str]) -> dict[_Place, list[Any]]:
        """`paths` are those that the program has made. None stands for a reading that is not to be repeated."""
        if not self._is_recording:
            return self._answers
        names = self._unexplained([*self._variables, *(Path(path).name for path in paths)])
        kept = {
            place: [it if not _is_a_reading(it) or any(_is_in(it, name) for name in names) else None for it in answers]
            for place, answers in self._answers.items()
            if place not in self._formats_data
        }
        return {place: answers for place, answers in kept.items() if any(it is not None for it in answers)}

    def _unexplained(self, names: list[str]) -> list[str]:
        """The names with a digit, less the formatted times in them."""
        formatted = {it for answers in self._answers.values() for it in answers if type(it) is str and len(it) > 3}
        names = [it for it in names[:_MOST_NAMES] if re.search(r"\d", it)]
        for text in formatted:
            names = [name.replace(text, "") for name in names]
        return names

    def repeated(self, paths: list[str]) -> list[str]:
        """The names, and the parts of names, that every run will make alike."""
        answers = [it for answers in self.record(paths).values() for it in answers if it is not None]
        readings = [it for it in answers if _is_a_reading(it)]
        made_of_fields = [Path(path).name for path in paths if any(_is_in(it, Path(path).name) for it in readings)]
        seconds = [_seconds(it) for it in readings if type(it) in (int, float)]
        return [*(str(it) for it in answers if not _is_a_reading(it)), *seconds, *made_of_fields]

    def _answer(self, place: _Place, real: Any) -> Any:
        number = self._calls[place]
        self._calls[place] += 1
        if self._is_recording:
            if number < _MOST_AT_ONE_PLACE:
                self._answers.setdefault(place, []).append(real)
            return real
        earlier = self._answers.get(place, [])
        return earlier[number] if number < len(earlier) and earlier[number] is not None else real

    def _read(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        reading = original(*arguments, **options)
        if arguments and original is self._local_time:
            return reading  # it converts another reading
        place = _place_of(original.__name__, sys._getframe(1).f_back) if self._interceptions else None
        return self._answer(place, reading) if place else reading

    def _format(self, original: Callable[..., str], *arguments: Any) -> str:
        text, place = original(*arguments), _place_of("strftime", sys._getframe(1).f_back)
        if not place:
            return text
        if self._is_recording and len(arguments) > 1 and not self._is_present(arguments[1]):
            self._formats_data.add(place)
        return str(self._answer(place, text))

    def _is_present(self, moment: Any) -> bool:
        """Whether it is a reading of the clock since Python started, or today's date."""
        for clock in (self._local_time, time.gmtime):
            first, last = clock(self._started_s - 1), clock(self._now() + 1)
            is_today = tuple(moment[3:6]) == (0, 0, 0) and tuple(moment[:3]) in (first[:3], last[:3])
            if is_today or calendar.timegm(first) <= calendar.timegm(moment) <= calendar.timegm(last):
                return True
        return False


def _place_of(function: str, caller: FrameType | None) -> _Place | None:
    """None for a library, whose readings are for its logs and its timeouts."""
    if caller is None:
        return None
    return _place_in(function, caller.f_code.co_filename, caller.f_code.co_name, str(caller.f_globals.get("__name__")))


@functools.lru_cache(maxsize=None)
def _place_in(function: str, file: str, caller: str, module: str) -> _Place | None:
    names_a_folder = function == "strftime" and module.partition(".")[0] in NAMING_PACKAGES
    if not names_a_folder and not is_user_file(file):
        return None
    return function, Path(file).name, caller


def _is_a_reading(answer: object) -> bool:
    return isinstance(answer, (int, float, datetime.datetime, time.struct_time))


def _is_in(reading: Any, name: str) -> bool:
    """As a count of seconds, or as a day and a month, or as an hour and a minute."""
    if isinstance(reading, (int, float)):
        if _seconds(reading) in name:
            return True
        reading = time.localtime(int(_seconds(reading)))
    _, month, day, hour, minute, *_ = reading.timetuple() if isinstance(reading, datetime.datetime) else reading
    pairs = ((hour, minute), (month, day), (day, month))
    patterns = (rf"(?<![\d.])0?{first}[-_:h]0?{second}(?!\d)|{first:02}{second:02}" for first, second in pairs)
    return any(re.search(pattern, name) for pattern in patterns)


def _seconds(reading: float) -> str:
    """Its first digits, which are the same in seconds, milliseconds and nanoseconds."""
    return str(int(reading))[:10]


def _names_and_seeds(frame: FrameType | None) -> Iterator[str]:
    """The texts and whole numbers in the variables of the user's running functions, and in their arguments' object."""
    while frame:
        if is_user_file(frame.f_code.co_filename):
            values = [*frame.f_globals.values(), *frame.f_locals.values()]
            settings = [it for it in values if type(it).__name__ in ("Namespace", "SimpleNamespace", "Args", "Config")]
            for value in (*values, *(it for holder in settings for it in getattr(holder, "__dict__", {}).values())):
                if issubclass(type(value), PurePath) or (type(value) is int and value < 1 << 64):
                    yield str(value)
                elif type(value) is str:
                    yield value[:1000]
        frame = frame.f_back
