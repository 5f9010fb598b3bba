"""Jobs that Slurm will not let the daemon edit. They are left out of the plan, so that they hold no slice."""

from collections import defaultdict
from collections.abc import Iterator

from slurm_miso.daemon.control.pauses import doubling_pause_s
from slurm_miso.daemon.control.results import Event, Results, amend
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.words import counted

_MAX_DOUBLINGS = 4
_CAUSE = "The likely cause is the site's job_submit plugin"
_FIX = "Make slurm_job_modify accept the edits of the daemon's user. slurmctld's log may name the rule."


def record(tick: Tick) -> Results:
    for job_id, message in tick.input.edit_results.items():
        if not (job := tick.jobs.get(job_id)):
            continue
        known = tick.record(job)
        if message and message != known.edit_refusal:
            yield Event(job, f"Slurm refused slurm-miso's edit of the job: {message}")
        if message and tick.now_s >= known.edit_retry_s:
            retry_s = tick.now_s + doubling_pause_s(tick.config.retry_s, known.refused_edits, _MAX_DOUBLINGS)
            yield amend(job, edit_refusal=message, refused_edits=known.refused_edits + 1, edit_retry_s=retry_s)
        elif not message and known.edit_refusal:
            # A site may accept a note and refuse an admission, so only a start resets the count.
            count = known.refused_edits if job.state is State.PENDING else 0
            yield amend(job, edit_refusal="", refused_edits=count, edit_retry_s=0.0)


def why_set_aside(tick: Tick, job: SlurmJob) -> str:
    known = tick.ledger.jobs.get(job.id)
    if not (known and known.edit_refusal and tick.now_s < known.edit_retry_s):
        return ""
    return f"Slurm refused slurm-miso's edit of the job ({known.edit_refusal}). {_CAUSE}; tell an administrator"


def problems(tick: Tick) -> Iterator[Problem]:
    by_message = defaultdict(list)
    for job_id, known in tick.ledger.jobs.items():
        if known.edit_refusal:
            by_message[known.edit_refusal].append(job_id)
    for message, ids in by_message.items():
        text = f"Slurm refuses slurm-miso's edits of {counted(len(ids), 'job')}, such as {ids[0]} ({message}). {_CAUSE}"
        yield Problem(text, _FIX, is_fatal=True)
