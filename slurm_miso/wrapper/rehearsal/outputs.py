"""Collects what one run has produced, under names that are the same in every run."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath

from slurm_miso.wrapper.rehearsal.contents import FieldContent, FileContent, LineContent, read_content
from slurm_miso.wrapper.rehearsal.times import without_stamps, without_times

CHECKPOINT_DIR = "job.checkpoint_dir()"
_PROGRESS_BAR = re.compile(r"%\||[━█]|\b(it/s|s/it)\b")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_RANDOM_ID = re.compile(r"(?<![0-9a-z])(?=[0-9-]*[a-f])[0-9a-f]{8}(-?[0-9a-f]{4}){0,6}(?![0-9a-z])")


@dataclass
class RunOutputs:
    state: FieldContent | None = None  # as an adapter reports it
    files: dict[str, FileContent] = field(default_factory=dict)
    left_by_save: set[str] = field(default_factory=set)  # the save wrote these, and the resumed program did not
    folder_counts: Counter[str] = field(default_factory=Counter)  # how many real folders share a time-stamped name
    printed: list[str] = field(default_factory=list)


def read_outputs(written: Mapping[str, Path | None], left_by_save: set[str], digest: Path, output: bytes) -> RunOutputs:
    outputs = RunOutputs(_read_state(digest), printed=_printed_lines(output))
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(written, key=lambda name: (path.lstat().st_mtime_ns if (path := written[name]) else 0, name)):
        if "__pycache__" not in PurePath(name).parts:
            groups[_stable_name(name)].append(name)
    for stable, names in groups.items():
        outputs.folder_counts[stable] = len({PurePath(name).parent for name in names})
        contents = [read_content(written[name]) for name in names]
        logs = [content for content in contents if isinstance(content, LineContent)]
        if len(logs) == len(contents):  # a log that each start continues in a new file is one log
            outputs.files[stable] = _joined(logs)
            if left_by_save.issuperset(names):
                outputs.left_by_save.add(stable)
            continue
        in_order = sorted(zip(names, contents, strict=True), key=lambda pair: pair[0] in left_by_save)
        for number, (name, content) in enumerate(in_order, 1):
            numbered = stable if number == 1 else f"{stable} (number {number})"
            outputs.files[numbered] = content
            if name in left_by_save:
                outputs.left_by_save.add(numbered)
    return outputs


def _stable_name(name: str) -> str:
    return _RANDOM_ID.sub("<id>", without_stamps(re.sub(r"(?<=tfevents)[^/]*$", ".*", name)))


def _joined(logs: list[LineContent]) -> LineContent:
    first, *later = logs
    lines = list(first.lines)
    for log in later:
        repeats_header = log.kind == "table" and log.lines[:1] == first.lines[:1]
        lines += log.lines[repeats_header:]
    # TensorBoard draws a repeated point once, and frameworks log some, such as hp_metric, at each start.
    return LineContent(sorted(set(lines), key=_step_first) if first.kind == "scalars" else lines, first.kind)


def _step_first(line: str) -> tuple[int, str]:
    return line.index(":"), line


def _read_state(digest: Path) -> FieldContent | None:
    fields: dict[str, str] = {}
    for path in sorted(digest.parent.glob(f"{digest.name}*")):
        rank = path.name.removeprefix(digest.name).lstrip(".")
        if not rank or rank.isdecimal():
            prefix = f"rank {rank}: " if rank else ""
            fields |= {prefix + name: str(value) for name, value in json.loads(path.read_text()).items()}
    return FieldContent.of(fields) if fields else None


def _printed_lines(output: bytes) -> list[str]:
    text = _TERMINAL_CODE.sub("", output.decode(errors="replace"))
    lines = [line.strip() for line in text.splitlines()]
    return [without_times(line) for line in lines if line and not _PROGRESS_BAR.search(line)]
