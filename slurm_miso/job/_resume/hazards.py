"""Finds what a second start of the program would do differently, and that no checkpoint can make up for."""

from __future__ import annotations

import ast
import os
import re
import sys
import time
from pathlib import Path
from typing import Collection

import torch

from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.imports import is_user_file
from slurm_miso.job._resume.startup import Startup
from slurm_miso.job._resume.written_files import Creation, WrittenFiles, text_descriptors

_SCRIPT_START_S = 600  # the batch script may have read the clock this long before it started Python
_EVENT_FILE = "tfevents"  # TensorBoard reads all the event files of a folder as one run


def check_startup(startup: Startup) -> None:
    """Raises NotResumable."""
    check_trackers()
    if not startup.is_resuming:
        _check_names(startup.files)


def check_before_save(startup: Startup, reopened: Collection[str]) -> None:
    check_trackers()
    check_open_files(startup.files, reopened)


def _check_names(files: WrittenFiles) -> None:
    for creation in reversed(files.creations):  # a folder before its parents
        if _EVENT_FILE in creation.path or not os.path.lexists(creation.path):
            continue
        name = Path(creation.path).name
        is_stable = any(name in Path(stable).parts for stable in files.stable_names)
        if not is_stable and _holds_the_time(name, files.started_s):
            raise NotResumable(
                f"{name[:60]} is named by the clock, so a resumed run would write elsewhere "
                "(name it with os.environ['SLURM_MISO_RUN_ID'])"
            )
        if Path(creation.path).is_dir() and (line := _search_for_a_free_name(creation)):
            raise NotResumable(
                f"{line} looks for a name that is not taken, so a resumed run would not write to {name[:40]} "
                "(name it with os.environ['SLURM_MISO_RUN_ID'], and use exist_ok=True)"
            )
        if line := _line_that_needs_a_new_path(creation):
            raise NotResumable(
                f"{line} creates {name[:40]} and expects it not to exist, but a resumed run would find it "
                "(use a fixed name, and exist_ok=True)"
            )
    window = files.started_s - _SCRIPT_START_S, time.time() + 1
    if any(window[0] <= torch.initial_seed() / unit <= window[1] for unit in (1, 1e3, 1e6, 1e9)):
        raise NotResumable(
            "its seed comes from the clock, so a resumed run would draw other data (fix it, or set none)"
        )


def check_trackers() -> None:
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is not None and not getattr(run, "disabled", False) and not _is_in_every_run(str(run.id)):
        raise NotResumable(
            "a resumed run would start a second Weights & Biases run "
            "(export WANDB_RUN_ID=$SLURM_MISO_RUN_ID WANDB_RESUME=allow)"
        )
    active_run = getattr(sys.modules.get("mlflow.tracking.fluent"), "active_run", lambda: None)()
    if active_run and not _is_in_every_run(active_run.info.run_id):
        raise NotResumable(
            "a resumed run would start a second MLflow run (create the run first, and set MLFLOW_RUN_ID)"
        )


def _is_in_every_run(tracker_id: str) -> bool:
    started_with = os.fsdecode(Path("/proc/self/environ").read_bytes())  # the trackers edit os.environ
    return os.environ["SLURM_MISO_RUN_ID"] in tracker_id or tracker_id in " ".join([started_with, *sys.argv])


def check_open_files(files: WrittenFiles, reopened: Collection[str]) -> None:
    """`reopened` are the paths that a resumed run has open again by the time it reaches its place."""
    text = text_descriptors()
    for file in files.open_for_writing():
        if (file.path, file.descriptor) in files.inherited or _EVENT_FILE in file.path or file.descriptor <= 2:
            continue
        name = Path(file.path).name[:60]
        if file.descriptor not in text:
            raise NotResumable(f"the binary file {name} is open for writing (open it for each write, in append mode)")
        if file.path not in reopened and not file.appends:
            raise NotResumable(f"{name} was opened inside the loop and is still open (open it before the loop)")


def _holds_the_time(name: str, started_s: float) -> bool:
    name = name.replace(os.environ["SLURM_MISO_RUN_ID"], "")
    earliest_s, now_s = int(started_s) - _SCRIPT_START_S, int(time.time())
    if any(earliest_s <= int(number[:10]) <= now_s for number in re.findall(r"\d{10,}", name)):
        return True
    digits = re.sub(r"\D", "", name)
    minutes = [clock(at_s) for at_s in range(earliest_s, now_s + 60, 60) for clock in (time.localtime, time.gmtime)]
    for minute in minutes:
        day, hour_and_minute = time.strftime("%d", minute), time.strftime("%H%M", minute)
        if re.search(rf"{day}(\d\d){{0,3}}{hour_and_minute}|^{hour_and_minute}\d\d$", digits):
            return True
    # A date that the user has typed stays the same after midnight.
    is_typed = name in " ".join([*sys.argv, *os.environ.values()])
    return not is_typed and any(time.strftime("%Y%m%d", minute) in digits for minute in minutes)


def _search_for_a_free_name(creation: Creation) -> str:
    """A loop such as `while os.path.exists(name)`, in a source file of the user's that has created this path."""
    for path in dict.fromkeys(path for path, _ in creation.stack if is_user_file(path) and Path(path).is_file()):
        for loop in ast.walk(ast.parse(Path(path).read_bytes())):
            if isinstance(loop, (ast.While, ast.For)) and _ends_when_a_path_is_free(loop):
                return f"{Path(path).name[:30]}:{loop.lineno}"
    return ""


def _ends_when_a_path_is_free(loop: ast.While | ast.For) -> bool:
    if isinstance(loop, ast.While) and _asks_whether_it_exists(loop.test):
        return True
    return any(
        isinstance(it, ast.If)
        and isinstance(it.test, ast.UnaryOp)
        and _asks_whether_it_exists(it.test.operand)
        and isinstance(it.body[-1], (ast.Break, ast.Return))
        for it in loop.body
    )


def _asks_whether_it_exists(test: ast.expr) -> bool:
    return isinstance(test, ast.Call) and getattr(test.func, "attr", "") in ("exists", "isdir", "is_dir")


def _line_that_needs_a_new_path(creation: Creation) -> str:
    """Such as `os.makedirs(path)` under no `if` and no `try`. It fails at a resume, or its loop picks another name."""
    callers = [(path, line) for path, line in creation.stack if not _is_plumbing(path)]
    if not (creation.fails_if_it_exists and callers and is_user_file(callers[0][0]) and Path(callers[0][0]).is_file()):
        return ""
    path, line = callers[0]
    tree = ast.parse(Path(path).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, (ast.If, ast.Try)) and node.lineno <= line <= (node.end_lineno or 0):
            is_a_test_of_the_path = isinstance(node, ast.If) and re.search("exists|is_?dir", ast.dump(node.test))
            if is_a_test_of_the_path or (isinstance(node, ast.Try) and node.handlers):
                return ""
        elif isinstance(node, ast.Attribute) and node.attr == "rmtree" and line - 5 <= node.lineno <= line:
            return ""  # the folder is cleared first, and what was in it is put back
    return f"{Path(path).name[:30]}:{line}"


def _is_plumbing(path: str) -> bool:
    return bool(re.search(r"^<frozen |/(os|pathlib)\.py$|/pathlib/|/job/_resume/", path))
