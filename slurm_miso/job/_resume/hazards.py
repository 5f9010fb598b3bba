"""Finds what a second start of the program would do differently, and that no checkpoint can make up for."""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path
from typing import Collection

from slurm_miso.job import _paths
from slurm_miso.job._resume.errors import NotResumable
from slurm_miso.job._resume.folder_answers import MOST_ANSWERS
from slurm_miso.job._resume.pytorch import IS_INSTALLED, torch
from slurm_miso.job._resume.startup import Startup
from slurm_miso.job._resume.written_files import WrittenFiles, text_descriptors

_SCRIPT_START_S = 600  # the batch script may have read the clock this long before it started Python
_MOST_BUILT_BYTES = 1 << 28
_PASS_THE_TASK = "do that in the batch script under `slurm-miso once`, and pass the result as an argument"
_EVENT_FILE = "tfevents"  # TensorBoard reads all the event files of a folder as one run


def check_startup(startup: Startup) -> None:
    """Raises NotResumable."""
    check_trackers()
    if startup.effects.first:
        raise NotResumable(startup.effects.first)
    if startup.folders.is_incomplete:
        raise NotResumable(f"it looks for over {MOST_ANSWERS:,} files before its loop (list their folders instead)")
    if not startup.is_resuming:
        _check_creations(startup.files, has_asked_git=startup.effects.has_asked_git)
        _check_seed(startup.files)
        _check_what_it_has_built(startup)


def check_before_save(startup: Startup, reopened: Collection[str]) -> None:
    check_trackers()
    check_open_files(startup.files, reopened)
    if not startup.is_resuming:
        _check_used_up(startup)
        _check_temporary_folders(startup.files)


def _check_creations(files: WrittenFiles, *, has_asked_git: bool) -> None:
    for creation in reversed(files.creations):  # a folder before its parents
        if _EVENT_FILE in creation.path or not os.path.lexists(creation.path) or _paths.is_temporary(creation.path):
            continue
        name = Path(creation.path).name
        if creation.fails_if_it_exists:
            raise NotResumable(f"it creates {name[:40]} and expects it not to exist (open it with 'w' instead of 'x')")
        is_stable = any(name in stable or (len(stable) > 3 and stable in name) for stable in files.stable_names)
        if not is_stable and _holds_the_time(name, files.started_s):
            raise NotResumable(
                f"{name[:60]} is named by the clock in a way that a resumed run cannot repeat "
                "(format the time with strftime)"
            )
        if has_asked_git and not is_stable and re.search(r"(?=\d*[a-f])[0-9a-f]{7}", name):
            raise NotResumable(f"{name[:40]} is named by git, whose answer a commit would change ({_PASS_THE_TASK})")
        if os.getpid() > 999 and str(os.getpid()) in re.findall(r"\d+", name):
            raise NotResumable(f"{name[:60]} is named by the process id (use os.environ['SLURM_MISO_RUN_ID'])")


def _check_seed(files: WrittenFiles) -> None:
    if not IS_INSTALLED:
        return
    seed, earliest_s = torch.initial_seed(), files.started_s - _SCRIPT_START_S
    is_a_time = any(earliest_s <= seed / unit <= time.time() + 1 for unit in (1, 1e3, 1e6, 1e9))
    if is_a_time and str(seed)[:10] not in files.stable_names and str(seed) not in " ".join(sys.argv):
        raise NotResumable(
            "its seed comes from the clock, so a resumed run would draw other data (fix it, or set none)"
        )


def _check_what_it_has_built(startup: Startup) -> None:
    """A resumed run is told that these files are missing, as the first was, and would build them again."""
    built = [Path(it.path) for it in startup.files.creations if startup.folders.was_missed(it.path)]
    sizes = {path: path.stat().st_size for path in built if path.is_file()}
    if sum(sizes.values()) > _MOST_BUILT_BYTES:
        raise NotResumable(
            f"it has built {max(sizes, key=sizes.__getitem__).name[:40]} before its loop, and a resumed run would "
            "build it again (prepare it in the batch script, under `slurm-miso once`)"
        )


def _check_used_up(startup: Startup) -> None:
    """A worker takes its task from a journal or a folder that others share, and must not take one twice."""
    files = startup.files
    for path in sorted(files.removed_first):
        if not os.path.lexists(path):
            raise NotResumable(f"it moves or removes {Path(path).name[:40]} before its loop ({_PASS_THE_TASK})")
    read = set(map(os.path.realpath, files.read_first)) if files.appended_first else set()
    for path in sorted(files.appended_first):
        if path in read or (startup.folders.was_missed(path) and not files.is_written_by_loop(path)):
            name = Path(path).name[:40]
            raise NotResumable(f"it consults and appends to {name} before its loop, as to a journal ({_PASS_THE_TASK})")


def _check_temporary_folders(files: WrittenFiles) -> None:
    for path in files.outputs_and_their_folders():
        if _paths.is_temporary(path) and Path(path).is_file():
            raise NotResumable(
                f"it writes {Path(path).name[:40]} to a folder from tempfile, and a resumed run would get another "
                "(write to job.checkpoint_dir())"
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
            raise NotResumable(f"the binary file {name} is open for writing (close it after each write)")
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
