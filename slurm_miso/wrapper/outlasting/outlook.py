"""The lines at the start of the log that say what the job will survive."""

import math

from slurm_miso.wrapper.outlasting.periods import Periods
from slurm_miso.wrapper.program.spec import Spec

PINNED = "for that reason, the job is not saved against a crash or before its time limit, and is not continued."
MISSED_SAVE = "its time is up, and it has no new checkpoint to go on from. Unless it saves now, it is not continued."


def of_crash(spec: Spec, *, is_adapted: bool, shared_file: str, repeats_in: str) -> str:
    if shared_file:
        return (
            f"the job will not survive a crash: it appends to {shared_file}, which may not be its alone, so later "
            "rows could not be taken back (give each job a new file)."
        )
    if spec.save_every_s == math.inf:
        return "the job does not save as it goes, so a crash costs it all that it has not saved itself."
    if not is_adapted and spec.save_every_s:
        return (
            "the program saves only as it exits, so --save-every also restarts it. After a crash it resumes from "
            "its last save. Of what it has written since, only rows in files of its own can be taken back."
        )
    if not is_adapted:
        return "the program saves only as it exits, so a crash costs it all that it has not saved (see --save-every)."
    repeats = f" Its later lines are then in {repeats_in} twice." if repeats_in else ""
    return f"the job saves as it goes, and resumes from its last save after a crash or a requeue.{repeats}"


def of_limit(periods: Periods, obstacle: str) -> str:
    if not periods.wanted:
        return "It saves before its time limit. With `slurm-miso run --continue N` it would then go on by itself."
    if obstacle:
        return f"It saves before its time limit, but will not be continued: {obstacle}."
    capped = ", which is the site's cap" if periods.allowed < periods.wanted else ""
    times = "once more" if periods.left == 1 else f"up to {periods.left} more times"
    return f"At its time limit it saves and is requeued, {times}{capped}."
