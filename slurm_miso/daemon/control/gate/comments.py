"""Keeps our text in the jobs' AdminComment current, and takes it out once they run."""

from collections.abc import Mapping, Set
from dataclasses import replace
from itertools import islice

from slurm_miso.daemon.control.gate import refused_edits
from slurm_miso.daemon.control.results import Results
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.actions import ActionPhase, Update
from slurm_miso.model.cluster import State
from slurm_miso.model.ticket import as_note

_NOTES_PER_TICK = 5


def tidy(tick: Tick, edited: Set[str]) -> Results:
    """Takes our text out for running jobs that still have it. `edited` has the jobs that this tick edits already.

    Only jobs whose slices exist are looked at, so the cost does not grow with the queue.
    """
    for gpu_id, gpu in tick.gpus.items():
        for job_id in (name for it in gpu.slices for name in (it.job_id, *it.sharers)):
            job = tick.jobs.get(job_id or "")
            if not (job and job.ticket_in_comment and job.state is State.RUNNING and job.place) or job.id in edited:
                continue
            if job.place.gpu_id == gpu_id and not refused_edits.why_set_aside(tick, job):
                why = "to leave AdminComment to the site"
                yield Update(job, "tidy", why, ticket=job.ticket, in_comment=False, phase=ActionPhase.COMMENTS)


def post_notes(tick: Tick, reasons: Mapping[str, str], edited: Set[str]) -> Results:
    """Shows in squeue why jobs wait."""
    return islice(_new_notes(tick, reasons, edited), _NOTES_PER_TICK)


def _new_notes(tick: Tick, reasons: Mapping[str, str], edited: Set[str]) -> Results:
    for job in tick.jobs.values():
        if not (job.waiting and job.gated) or job.is_only_offered or job.id in edited or job.id not in reasons:
            continue
        if job.array and not job.run:  # an update would split the task from the array's record
            continue
        # An edit clears Slurm's reason until its next pass, so a note on the reason that we infer would never settle.
        if job.stopped_by and job.reason == "None":
            continue
        note = as_note(tick.input.for_owner(job, reasons[job.id]))
        if note != job.ticket.note and not refused_edits.why_set_aside(tick, job):
            yield Update(job, "waits", note, ticket=replace(job.ticket, note=note), phase=ActionPhase.COMMENTS)
