"""Runs the site's `after_create` and `before_destroy` commands, which can restart an agent such as DCGM."""

import os
import signal
import subprocess
from collections.abc import Sequence

from slurm_miso.node.records import SliceRecord

_LIMIT_S = 15


def run(command: Sequence[str], record: SliceRecord) -> None:
    """A failure is only logged, because the job matters more than the agent."""
    variables = {
        "SLURM_MISO_JOB": record.job_id,
        "SLURM_MISO_GPU": str(record.gpu),
        "SLURM_MISO_GPU_UUID": record.gpu_uuid,
        "SLURM_MISO_PROFILE": record.profile,
        "SLURM_MISO_START": str(record.start),
        "SLURM_MISO_SLICE_UUID": record.device.uuid if record.device else "",
    }
    # Output is discarded, because an agent started by the command would otherwise keep the hook's pipe open.
    quiet = subprocess.DEVNULL
    try:
        child = subprocess.Popen(
            command, env=os.environ | variables, stdin=quiet, stdout=quiet, stderr=quiet, start_new_session=True
        )
        if status := child.wait(_LIMIT_S):
            print(f"{command[0]} ended with status {status}")
    except OSError as error:
        print(f"{command[0]} cannot be run: {error.strerror}")
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGKILL)
        print(f"{command[0]} was killed after {_LIMIT_S} s")
