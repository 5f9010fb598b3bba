"""Reads how jobs ended: from slurmctld, which remembers them for MinJobAge, and from slurmdbd."""

import os
from collections.abc import Collection

from slurm_miso.model.endings import Ending
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell, unless_forgotten

_FIELDS = ("JobArrayID", "State", "EndTime", "exit_code", "NodeList", "tres-per-node")
_RUN_FIELDS = "JobID,State,End,ExitCode,NodeList,ReqTRES"
_MOST_NAMED = 200  # beyond this, one listing of all jobs is cheaper than a long command line


def recent_endings(shell: Shell, job_ids: Collection[str]) -> dict[str, Ending]:
    """Leaves out the jobs that have not ended, and those that slurmctld has forgotten."""
    named = [f"--jobs={','.join(job_ids)}"] if len(job_ids) <= _MOST_NAMED else []
    options = "--noheader", "--all", "--array", "--states=all", f"--Format={listings.format_of(_FIELDS)}"
    listing = ""
    with unless_forgotten():
        listing = shell.run("squeue", *options, *named)
    found = (_recent(row) for row in listings.rows_of(listing, _FIELDS) if row["EndTime"].isdecimal())
    return {it.job_id: it for it in found if it.job_id in job_ids and it.is_final}


def _recent(row: listings.Row) -> Ending:
    exit_code, signal = _code_and_signal(row["exit_code"])
    return Ending(
        job_id=row["JobArrayID"],
        state=row["State"],
        end_s=int(row["EndTime"]),
        has_run=bool(row["NodeList"]),
        exit_code=exit_code,
        signal=signal,
        node=row["NodeList"],
        asks_for_mig="mig" in row["tres-per-node"],
    )


def _code_and_signal(text: str) -> tuple[int, int]:
    """Slurm 22.05 prints the status that `wait` gave, and 24.11 prints CODE:SIGNAL."""
    code, has_signal, signal = text.partition(":")
    if has_signal:
        return int(code), int(signal)
    status = int(text) & 0xFFFF if text.isdecimal() else 0
    return os.WEXITSTATUS(status), os.WTERMSIG(status)


def recorded_runs(shell: Shell, job_id: str) -> list[Ending]:
    """Each finished run, oldest first. Only slurmdbd keeps the cause of a requeue."""
    options = "--noheader", "--parsable2", "--allocations", "--duplicates", f"--format={_RUN_FIELDS}"
    runs = []
    for row in (line.split("|") for line in shell.run("sacct", *options, f"--jobs={job_id}").splitlines()):
        if len(row) == 6 and row[0] == job_id and row[2].isdecimal():
            code, _, signal = row[3].partition(":")
            node = "" if row[4] == "None assigned" else row[4]
            ending = Ending(
                job_id=job_id,
                state=row[1].split()[0],
                end_s=int(row[2]),
                has_run=bool(node),
                exit_code=int(code),
                signal=int(signal),
                node=node,
                asks_for_mig="gres/mig" in row[5],
            )
            runs.append(ending)
    return sorted(runs, key=lambda run: run.end_s)
