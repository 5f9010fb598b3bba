"""Decides what differs between the outputs of two runs. It reads no files and starts nothing.

Time stamps, durations and speeds are not differences, in a file or in its name. Nor is a checkpoint that only the
interruption wrote, unless it has "best" in its name. A second time-stamped folder is one, because the results are
then split in two.
"""

import re
from dataclasses import dataclass, field
from pathlib import PurePath

from slurm_miso.wrapper.rehearsal.contents import FieldContent, FileContent, LineContent
from slurm_miso.wrapper.rehearsal.findings import some_of
from slurm_miso.wrapper.rehearsal.line_comparison import compare_lines
from slurm_miso.wrapper.rehearsal.outputs import CHECKPOINT_DIR, RunOutputs
from slurm_miso.wrapper.rehearsal.pickles import DIGEST

_STATE, _PRINTED = "the training state", "the last lines printed"
_LAST_LINES = 5
_STATE_FILE = re.compile(
    r"\.(pt|pth|tar|ckpt|bin|safetensors|npy|npz|pkl|pickle|h5|keras|msgpack)$|(checkpoint|ckpt|weights|state)[^/]*$"
)
_ABOUT_RESTART = re.compile(r"resum|restor|restart|checkpoint|\bsav(e|ing)|\bload|signal", re.IGNORECASE)
_VARIES = "two undisturbed runs also differ"


@dataclass
class RunComparison:
    equal: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    irreproducible: list[str] = field(default_factory=list)  # state that two undisturbed runs do not agree on
    has_state: bool = False  # weights or a checkpoint were among what was compared


def compare_runs(
    undisturbed: RunOutputs, interrupted: RunOutputs, repeated: RunOutputs | None = None, *, same_batch: bool = True
) -> RunComparison:
    """`repeated` is a second undisturbed run. Without `same_batch`, only the beginnings of logs can be compared."""
    result, repeated = RunComparison(), repeated or undisturbed
    if not same_batch:
        _compare_beginnings(result, undisturbed, interrupted, repeated)
        return result
    if undisturbed.state:
        nothing = FieldContent({})
        _compare(result, _STATE, undisturbed.state, interrupted.state or nothing, repeated.state or nothing)
    for name in sorted(undisturbed.files.keys() | interrupted.files.keys()):
        # An adapter's own files record when it saved, and it has reported the state that they hold.
        if not (undisturbed.state and name.startswith(CHECKPOINT_DIR) and not _is_best(name)):
            _compare_file(result, name, undisturbed, interrupted, repeated)
    _compare_printed(result, undisturbed.printed, interrupted.printed, repeated.printed)
    return result


def _is_best(name: str) -> bool:
    return "best" in name.lower()


def _compare_file(
    result: RunComparison, name: str, undisturbed: RunOutputs, interrupted: RunOutputs, repeated: RunOutputs
) -> None:
    expected, actual, again = (run.files.get(name) for run in (undisturbed, interrupted, repeated))
    is_resize_checkpoint = name in interrupted.left_by_save and not _is_best(name)
    if expected is None:
        # Where files are named at random, this one may stand for one of them.
        random_names = undisturbed.files.keys() - repeated.files.keys()
        is_renamed = name in repeated.files or any(_shape(name) == _shape(other) for other in random_names)
        if not (is_resize_checkpoint or is_renamed):
            result.differences.append(f"{name}: only the interrupted run wrote or deleted it")
    elif again is None:
        result.unchecked.append(f"{name}: a second undisturbed run wrote no file of this name")
    elif actual is None:
        result.differences.append(f"{name}: the interrupted run did not write it, or deleted it")
    elif interrupted.folder_counts[name] > undisturbed.folder_counts[name]:
        result.differences.append(f"{name}: the resumed program began a second folder, so the output is split")
    elif is_resize_checkpoint and expected != actual and _line_count(actual) >= _line_count(expected):
        result.unchecked.append(f"{name}: it still holds what was saved at the interruption")
    else:
        _compare(result, name, expected, actual, again)


def _shape(name: str) -> tuple[int, str, str]:
    path = PurePath(name)
    return len(path.parts), path.parts[0] if len(path.parts) > 2 else "", path.suffix


def _line_count(content: FileContent) -> int:
    return len(content.lines) if isinstance(content, LineContent) else 0


def _compare(result: RunComparison, name: str, expected: FileContent, actual: FileContent, again: FileContent) -> None:
    is_state = name == _STATE or name.startswith(CHECKPOINT_DIR) or bool(_STATE_FILE.search(name))
    result.has_state |= is_state
    remarks = len(result.differences) + len(result.unchecked)
    if isinstance(expected, FieldContent) and isinstance(actual, FieldContent) and isinstance(again, FieldContent):
        varies = _compare_fields(result, name, expected.fields, actual.fields, again.fields)
    elif isinstance(expected, LineContent) and isinstance(actual, LineContent) and isinstance(again, LineContent):
        varies = _compare_log(result, name, expected, actual.lines, again.lines)
    elif varies := expected != again:
        result.unchecked.append(f"{name}: {_VARIES}")
    else:
        result.differences.append(f"{name}: its content is of another kind")
    if varies and is_state:
        result.irreproducible.append(name)
    if remarks == len(result.differences) + len(result.unchecked):
        result.equal.append(name)


def _compare_fields(
    result: RunComparison, name: str, expected: dict[str, str], actual: dict[str, str], again: dict[str, str]
) -> bool:
    """Returns whether a number or an array is not reproducible. A string, such as a run's name, does not count."""
    keys = list(expected | actual)
    varying = [key for key in keys if expected.get(key) != again.get(key)]
    differing = [key for key in keys if again.get(key) == expected.get(key) != actual.get(key)]
    if varying:
        result.unchecked.append(f"{name}: {_VARIES} in {some_of(varying)}")
    if differing:
        differing.sort(key=lambda key: _is_digest(expected.get(key, "")))  # values that can be read come first
        described = [_described(key, expected.get(key), actual.get(key)) for key in differing]
        result.differences.append(f"{name}: {some_of(described, 6)}")
    tensors = {key for key, value in expected.items() if name == _STATE and "with checksum" in value}
    if tensors and tensors.isdisjoint(varying):  # the weights repeat, so a number that does not is a time
        return False
    return any(not expected.get(key, "").startswith("'") for key in varying)


def _is_digest(value: str) -> bool:
    return value.startswith(DIGEST) or bool(re.search(r"\b(?=\d*[a-f])[0-9a-f]{12,}\b", value))


def _described(key: str, expected: str | None, actual: str | None) -> str:
    if expected is None or actual is None:
        return f"{key} is {'new' if expected is None else 'missing'}"
    return f"{key} differs" if _is_digest(expected) else f"{key} is {_short(actual)} instead of {_short(expected)}"


def _compare_log(result: RunComparison, name: str, expected: LineContent, actual: list[str], again: list[str]) -> bool:
    found = compare_lines(expected.lines, actual, again)
    added = found.added
    if expected.kind in ("log", "text") and not found.lost:
        # A program may well log that it has started, saved or resumed.
        added = [
            it for it in added if expected.kind == "text" and re.search(r"\d", it) and not _ABOUT_RESTART.search(it)
        ]
        if found.added and not added:
            result.notes.append(f"{name} has all its lines, and also {_counted(found.added, 'more')}.")
    if found.lost or added or found.reordered:
        result.differences.append(f"{name}: {_line_changes(found.lost, added)}")
    if found.varying:
        result.unchecked.append(f"{name}: {_VARIES}, as in {_short(found.varying[0])!r}")
    return bool(found.varying)


def _line_changes(lost: list[str], added: list[str]) -> str:
    if len(lost) == len(added) > 0:
        differs_at = next((at for at, letter in enumerate(lost[0]) if letter != added[0][at : at + 1]), len(lost[0]))
        start = max(0, differs_at - 50)  # so that the difference is in view
        omitted = "..." if start else ""
        expected, actual = (_short(omitted + lines[0][start:]) for lines in (lost, added))
        others = f", and differs in {len(lost)} lines in all" if len(lost) > 1 else ""
        return f"the interrupted run has {actual!r} instead of {expected!r}{others}"
    changes = []
    if added:
        changes.append(f"has {_counted(added, 'extra')}")
    if lost:
        changes.append(f"lacks {_counted(lost, 'expected')}")
    return f"the interrupted run {', and '.join(changes) or 'has the same lines in another order'}"


def _counted(lines: list[str], adjective: str) -> str:
    example = repr(_short(lines[0])) if lines else ""
    return f"1 {adjective} line, {example}" if len(lines) == 1 else f"{len(lines)} {adjective} lines, such as {example}"


def _short(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:80]}...{text[-37:]}"


def _compare_printed(result: RunComparison, expected: list[str], actual: list[str], again: list[str]) -> None:
    """Each start prints its own preamble, so the last lines need only be somewhere in the interrupted run's output."""
    last = expected[-_LAST_LINES:]
    found = compare_lines(last, actual, again[-_LAST_LINES:])
    if found.lost:
        instead = compare_lines(expected, actual[-_LAST_LINES:], expected).added[-len(found.lost) :]
        result.differences.append(f"{_PRINTED}: {_line_changes(found.lost, instead)}")
    if found.varying:
        result.unchecked.append(f"{_PRINTED}: {_VARIES}, as in {_short(found.varying[0])!r}")
        if not result.has_state:
            result.irreproducible.append(_PRINTED)
    if last and not found.lost and not found.varying:
        result.equal.append(_PRINTED)


def _compare_beginnings(result: RunComparison, *runs: RunOutputs) -> None:
    for name in sorted(runs[0].files):
        logs = [content for run in runs if isinstance(content := run.files.get(name), LineContent)]
        is_growing = not any(name in run.left_by_save for run in runs) and not _STATE_FILE.search(name)
        if len(logs) == len(runs) and is_growing and (length := min(len(log.lines) for log in logs) // 2):
            # The second half leaves room for lines that were added at the restart.
            expected, actual, again = logs[0].lines[:length], logs[1].lines, logs[2].lines[:length]
            if lost := compare_lines(expected, actual, again).lost:
                result.differences.append(f"{name}: {_line_changes(lost, [])}")
            else:
                result.equal.append(f"the beginning of {name}")
