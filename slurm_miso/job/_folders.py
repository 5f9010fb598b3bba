"""Where a job's checkpoints are. Several users may share the directory in which their jobs start."""

from __future__ import annotations

import os
from pathlib import Path

RECORDS_PREFIX = ".slurm-miso-"
_ADAPTERS_FILES = ("torch.pt", "lightning.pt", "lightning.ckpt", "complete")


def own_run_id() -> str:
    return os.environ.get("SLURM_MISO_RUN_ID") or os.environ.get("SLURM_JOB_ID") or "local"


def is_own(path: Path) -> bool:
    """Whether it exists and belongs to this user. Windows has no owners that Python can see."""
    try:
        return not hasattr(os, "getuid") or path.stat().st_uid == os.getuid()
    except OSError:
        return False


def work_dir() -> Path:
    """The current directory will not do, because a script may have changed to a disk that the next node lacks."""
    return Path(os.environ.get("SLURM_MISO_WORK_DIR") or os.environ.get("SLURM_SUBMIT_DIR", "")).absolute()


def records() -> Path:
    """This user's hidden folder. In a container, only Slurm's variable still tells who the user is."""
    uid = os.environ.get("SLURM_JOB_UID") or getattr(os, "getuid", str)()
    return Path(os.environ.get("SLURM_MISO_CHECKPOINTS") or work_dir(), f"{RECORDS_PREFIX}{uid}").absolute()


def visible_root(run_id: str) -> Path:
    if os.environ.get("SLURM_MISO_CHECKPOINTS"):
        return Path(os.environ["SLURM_MISO_CHECKPOINTS"]).absolute()
    submitted = Path(os.environ.get("SLURM_SUBMIT_DIR", ""), "checkpoints").absolute()
    started = work_dir() / "checkpoints"
    # The two differ with --chdir. Checkpoints of format 1 were written under the directory of submission.
    is_older_job = os.path.lexists(submitted / run_id) and not os.path.lexists(started / run_id)
    return submitted if is_older_job else started


def of_program(run_id: str) -> Path:
    """For the checkpoints that a program writes itself: `checkpoints/RUN_ID`, unless that is another user's."""
    visible, hidden = visible_root(run_id) / run_id, records() / "programs" / run_id
    if os.path.lexists(hidden):
        return hidden
    if os.path.lexists(visible):
        return visible if is_own(visible) else hidden
    return visible if can_be_made(visible) else hidden


def of_adapter(run_id: str, stage: str) -> Path:
    """For the private checkpoint of an adapter. One that lies among the program's own is resumed where it is."""
    programs = of_program(run_id) / stage
    if os.environ.get("SLURM_MISO_CHECKPOINTS") or any(is_own(programs / name) for name in _ADAPTERS_FILES):
        return programs
    return records() / "checkpoints" / run_id / stage


def last_written_s(run_id: str) -> float | None:
    """None if this user has no checkpoints under that run id."""
    folders = (of_program(run_id), of_adapter(run_id, ""))
    return max((folder.stat().st_mtime for folder in folders if folder.exists()), default=None)


def can_be_made(path: Path) -> bool:
    nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def make(directory: Path, stage: str) -> str:
    """Creates a stage's folder, which only its owner can enter. Returns why that failed, if it did."""
    of_job = directory.parent if stage else directory
    try:
        if records() in directory.parents:
            records().mkdir(mode=0o700, parents=True, exist_ok=True)
            if not is_own(records()):
                return f"{records().name} belongs to another user"
        of_job.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.mkdir(exist_ok=True)
    except OSError as error:
        return str(error.strerror)
    return "" if os.access(directory, os.W_OK) else "Permission denied"
