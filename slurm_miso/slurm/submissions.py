"""Reads what a batch job's kind is made from, in the same way whether the job waits or runs."""

import re

from slurm_miso.errors import MisoError
from slurm_miso.model.job_kind import Submission
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell

_FIELDS = ("JobID", "ArrayJobID", "BatchFlag", "WorkDir", "Name")
_READS_ARGUMENTS = re.compile(r"\$\{?[1-9@*]|\$\{![a-zA-Z_]|\bgetopts\b")
_VARIABLE = re.compile(r"\$\{?(?!SLURM|CUDA_|(?:HOME|USER|PWD|HOSTNAME|TMPDIR|[A-Z_]*PATH)\b)([A-Z][A-Z0-9_]*)\b")
_ASSIGNED = re.compile(r"\b([A-Z][A-Z0-9_]*)=(?![\"']?\$\{?\1\b)")  # but not as in BATCH=${BATCH:-32}
_SHELL = re.compile(r"#!.*\b(ba|da|z|k)?sh\b")
_TIMEOUT_S = 10
_DATABASE_TIMEOUT_S = 3  # a node may be unable to reach slurmdbd, and its watcher takes no sample meanwhile


def read_submission(shell: Shell, job_id: str) -> Submission | None:
    """Of "12" or "12_3". None for a job with no batch script. Only its owner and Slurm's operators may ask.

    The tasks of an array are alike, unless somebody has edited one, so a caller can read one for all.
    """
    options = "--noheader", "--all", "--states=all", f"--Format={listings.format_of(_FIELDS)}"
    listing = shell.run("squeue", *options, f"--jobs={job_id}", timeout_s=_TIMEOUT_S)
    row = next(listings.rows_of(listing, _FIELDS), None)
    if not row or row["BatchFlag"] == "0":
        return None
    script = shell.run("scontrol", "write", "batch_script", row["JobID"], "-", timeout_s=_TIMEOUT_S)
    if not script.startswith("#!"):  # scontrol reports a failure with an exit status of 0
        raise MisoError(f"Slurm did not give the script of job {job_id}")
    return Submission(
        job_id=row["ArrayJobID"],
        name=row["Name"],
        directory=row["WorkDir"],
        script=script,
        command_line=_command_line(shell, row["ArrayJobID"], script),
    )


def reads_arguments(script: str) -> bool:
    return not _SHELL.match(script) or bool(_READS_ARGUMENTS.search(script))


def reads_exported_variables(script: str) -> bool:
    """Such a variable may come from `sbatch --export=ALL,BATCH=512`."""
    return bool(set(_VARIABLE.findall(script)) - set(_ASSIGNED.findall(script)))


def _command_line(shell: Shell, job_id: str, script: str) -> str | None:
    if reads_arguments(script):
        return _submit_line(shell, job_id)
    return (_submit_line(shell, job_id) or "") if reads_exported_variables(script) else ""


def _submit_line(shell: Shell, job_id: str) -> str | None:
    """slurmctld does not show a script's arguments. slurmdbd does, where a site has it."""
    options = "--noheader", "--parsable2", "--allocations", "--format=SubmitLine"
    try:
        lines = shell.run("sacct", *options, f"--jobs={job_id}", timeout_s=_DATABASE_TIMEOUT_S).splitlines()
    except MisoError:
        return None
    return "\n".join(dict.fromkeys(filter(None, lines))) or None  # each task of an array repeats it
