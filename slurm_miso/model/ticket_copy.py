"""The daemon's copy of a ticket, which stands in when the job's `AdminComment` has none."""

from dataclasses import replace

from msgspec import Struct

from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ticket import Ticket, read_ticket, write_ticket


class Proposal(Struct, frozen=True):
    """A ticket that goes with an edit of the job. It counts only once Slurm shows that edit, which may fail."""

    text: str
    admits: bool
    limit_s: int | None  # this and `nice` are the job's values before the edit
    nice: int

    def has_landed(self, job: SlurmJob, run: int) -> bool:
        if self.admits:
            return not job.waiting or not job.gated or job.run > run
        return (job.limit_s, job.nice) != (self.limit_s, self.nice)


class TicketCopy(Struct, frozen=True):
    uid: int
    run: int
    submitted_s: int
    text: str
    proposal: Proposal | None = None

    @classmethod
    def of(cls, job: SlurmJob) -> "TicketCopy":
        return cls(job.uid, job.run, job.submitted_s, _text(job.ticket))

    @classmethod
    def before(cls, update: Update) -> "TicketCopy":
        """The copy to store before the update is sent."""
        job, admits = update.job, update.gated is False
        text = _text(update.ticket or job.ticket)
        if not admits and update.limit_s in (None, job.limit_s) and update.nice in (None, job.nice):
            return cls(job.uid, job.run, job.submitted_s, text)
        return cls(job.uid, job.run, job.submitted_s, _text(job.ticket), Proposal(text, admits, job.limit_s, job.nice))

    def ticket_of(self, job: SlurmJob) -> Ticket | None:
        """None if the copy belongs to an older job with the same id. Only a requeue changes a job's submit time."""
        if job.uid != self.uid or job.run < self.run or (job.run == 0 and job.submitted_s != self.submitted_s):
            return None
        proposal = self.proposal
        return read_ticket(proposal.text if proposal and proposal.has_landed(job, self.run) else self.text)

    def ticket_at_start(self, uid: int) -> Ticket | None:
        """For the prolog: the job is starting, so its admission has landed."""
        return read_ticket(self.proposal.text if self.proposal else self.text) if uid == self.uid else None


def copy_name(job: SlurmJob) -> str:
    """Tasks that are as they were submitted share their array's copy, so that a large array costs one file."""
    return job.array if job.array and not job.run and not job.ticket.assignment else job.id


def _text(ticket: Ticket) -> str:
    return write_ticket(replace(ticket, note=""))  # notes change often, and nothing depends on them
