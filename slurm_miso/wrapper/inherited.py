"""Drops the variables that a job has inherited from the job that submitted it, on a node that has no hook to do so."""

import os

_OF_ONE_JOB = (
    *("PROFILE", "MEMORY_MIB", "SM_SHARE", "JOB", "RUN", "SINCE", "SPOOL", "POLL_S", "WORK_DIR", "MPS_CONTROL"),
    *("BELOW_REQUEST", "LOG_MODE", "SOCKET", "STAGE", "SIGNAL", "WRAPPED_JOB", "WATCHED", "GRACE", "HAS_SAVED"),
)


def drop_inherited() -> None:
    """job_submit.lua marks such a job by emptying SLURM_MISO_WORK_DIR, which the hooks and the wrapper never do."""
    if os.environ.get("SLURM_MISO_WORK_DIR") != "":
        return
    for name in _OF_ONE_JOB:
        os.environ.pop(f"SLURM_MISO_{name}", None)
    if not os.environ.get("SLURM_MISO_RUN_ID"):  # otherwise the script has chosen one
        os.environ.pop("SLURM_MISO_RUN_ID", None)
