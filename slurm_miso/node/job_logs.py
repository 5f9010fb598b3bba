"""Decides whether a start of a job truncates its logs, which Slurm has opened for appending in case of a resize.

The prolog only leaves a mark. The job's own task truncates the files, as its owner, through the open descriptors.
"""

from pathlib import Path

from slurm_miso.model.messages import Phase
from slurm_miso.spool.files import replace_file
from slurm_miso.spool.layout import Spool

_STOPPED_TO_RESUME = (Phase.SAVED, Phase.PARKED, Phase.PREEMPTED, Phase.OUT_OF_TIME)
_RESUMED = "resumed"  # it outlasts the report, and cli_filter.lua looks for it too
_FINISHED_LINES = "finished.*"  # the wrapper's marks on the lines of the script that a later run skips


def mark(node_dir: Path, slurm_id: str, *, truncates: bool) -> None:
    marker = node_dir / f"{slurm_id}.truncate"
    if truncates:
        replace_file(marker, b"")
    else:
        marker.unlink(missing_ok=True)


def carry_on(spool: Spool, uid: int, job_id: str) -> bool:
    """Whether a restarted job builds on an earlier run, whose output it will not print again."""
    directory, report = spool.job_dir(uid, job_id), spool.read_report(uid, job_id)
    with spool.as_user(uid):
        if (report and report.phase in _STOPPED_TO_RESUME) or any(directory.glob(_FINISHED_LINES)):
            replace_file(directory / _RESUMED, b"", mode=0o600)
        return (directory / _RESUMED).exists()
