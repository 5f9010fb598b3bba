"""Recognises time stamps, durations and speeds, which differ between any two runs."""

import re

TIME = "<time>"
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_NUMBER = r"\d+(?:\.\d+)?(?:e[-+]?\d+)?"
_STAMP = re.compile(
    r"(?<!\d)(?<!\d\.)(?:"
    r"20\d\d([-_/.]?)(?:0\d|1[0-2])\1[0-3]\d(?:[T _-]?[0-2]\d(?:[-_:.]?[0-5]\d){1,2}(?:[._,]\d{3,9})?)?"  # a date
    rf"|{_MONTH} {{0,2}}\d\d?[ _][0-2]\d[-:]\d\d[-:]\d\d"  # Dec27_07-06-49
    r"|\d+:[0-5]\d:[0-5]\d(?:[.,]\d{3,9})?|[0-2]\d-[0-5]\d-[0-5]\d"  # a time of day, or time passed
    r"|(?:1[7-9]|2[01])\d{8}(?:\.\d+|\d{3}|\d{6}|\d{9})?"  # since 1970
    r")(?!\d)"
)
_WORDS = r"(?:time|runtime|walltime|timestamp|elapsed|took|duration|seconds?|secs?|ms|speed|throughput)"
_NAME = rf"(?<![a-z]){_WORDS}(?:_(?:s|taken|spent|total|per_[a-z]+))?"
_LABELLED = re.compile(rf"({_NAME}[\"']?[ :=]+[\"']?){_NUMBER}", re.IGNORECASE)
_WITH_UNIT = re.compile(rf"(?<![\w.]){_NUMBER} ?(?:[mµun]?s|secs?|seconds?|minutes?|hours?|\w+/s(?:ec)?)\b(?![=:])")
_TIME_FIELD = re.compile(rf"{_NAME}$|time_elapsed\.\w+$", re.IGNORECASE)


def without_stamps(text: str) -> str:
    return _STAMP.sub(TIME, text)


def without_times(text: str) -> str:
    return _WITH_UNIT.sub(TIME, _LABELLED.sub(rf"\1{TIME}", without_stamps(text)))


def field_without_times(name: str, value: str) -> str:
    """Only a plain number can be a duration: `time_embedding.weight` is state."""
    return TIME if _TIME_FIELD.search(name) and re.fullmatch(_NUMBER, value) else without_stamps(value)
