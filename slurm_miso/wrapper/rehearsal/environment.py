"""The variables that sbatch and the TaskProlog give a job. Frameworks behave differently when they see them."""

import os
import socket
from collections.abc import Mapping
from pathlib import Path

# Above Slurm's default MaxJobId, so that a program which calls `scontrol requeue` cannot reach a real job.
_JOB_ID = "67108863"
_SEED = "271828"
# A rehearsal inside a real job must not use that job's spool or wrapper.
_NOT_INHERITED = (
    "SLURM_MISO_SPOOL",
    "SLURM_MISO_SOCKET",
    "SLURM_MISO_SEED",
    "SLURM_MISO_SAVE_AT",
    "SLURM_RESTART_COUNT",
)
_WHOLE_GPU = {"SLURM_MISO_PROFILE": "7g.40gb", "SLURM_MISO_MEMORY_MIB": "40192", "SLURM_MISO_SM_SHARE": "1.0"}


def job_environment(
    inherited: Mapping[str, str],
    *,
    directory: Path,
    checkpoints: Path,
    digest: Path,
    restarts: int,
    save_at: int | None,
) -> dict[str, str]:
    """Inside an allocation the real job's variables stay."""
    batch_job = {} if "SLURM_JOB_ID" in inherited else _batch_job()
    environment = _WHOLE_GPU | batch_job | {name: it for name, it in inherited.items() if name not in _NOT_INHERITED}
    environment |= {
        "PWD": str(directory),
        "SLURM_SUBMIT_DIR": str(directory),
        "SLURM_JOB_NAME": "rehearsal",  # Lightning ignores Slurm in a job named "bash" or "interactive"
        "SLURM_MISO_JOB": environment["SLURM_JOB_ID"],
        "SLURM_MISO_RUN": str(restarts),
        "SLURM_MISO_RUN_ID": f"rehearsal-{os.getpid()}",
        "SLURM_MISO_CHECKPOINTS": str(checkpoints),
        "SLURM_MISO_STATE_DIGEST": str(digest),
    }
    # Only a first start is seeded. After a real resize, a program has just the seeds that it saved.
    environment |= {"SLURM_RESTART_COUNT": str(restarts)} if restarts else {"SLURM_MISO_SEED": _SEED}
    return environment | ({} if save_at is None else {"SLURM_MISO_SAVE_AT": str(save_at)})


def _batch_job() -> dict[str, str]:
    node, cpus = socket.gethostname().partition(".")[0], str(len(os.sched_getaffinity(0)))
    names_by_value = [
        (_JOB_ID, "SLURM_JOB_ID SLURM_JOBID"),
        (node, "SLURM_JOB_NODELIST SLURM_NODELIST SLURMD_NODENAME SLURM_SUBMIT_HOST"),
        (cpus, "SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE"),
        ("1", "SLURM_NTASKS SLURM_NPROCS SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_TASKS_PER_NODE"),
        ("0", "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_GTIDS"),
        ("rehearsal", "SLURM_JOB_PARTITION SLURM_CLUSTER_NAME"),
        (str(os.getuid()), "SLURM_JOB_UID"),
        (str(os.getgid()), "SLURM_JOB_GID"),
    ]
    return {name: value for value, names in names_by_value for name in names.split()}
