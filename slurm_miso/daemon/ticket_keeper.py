"""Keeps the spool's copies of the tickets up to date. A tick in which no ticket has changed does no I/O here."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from slurm_miso.model.actions import Update
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ticket_copy import TicketCopy, copy_name
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.tickets import with_copied_tickets

_WRITES_PER_TICK = 100  # so that a burst of submissions does not delay a tick; an admission is always written


class TicketKeeper:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._copies: dict[str, TicketCopy | None] = {}  # by `copy_name`; the daemon is their only writer
        self._unwritten: dict[str, TicketCopy] = {}
        self._seen: dict[str, object] = {}  # by job id: what the job's copy was last made from

    def restore(self, jobs: Sequence[SlurmJob]) -> tuple[SlurmJob, ...]:
        """Raises MisoError if a copy cannot be read, or its job would be taken for one that has lost its ticket."""
        return with_copied_tickets(jobs, self._copy)

    def _copy(self, name: str) -> TicketCopy | None:
        if name not in self._copies:
            self._copies[name] = self._spool.read_ticket_copy(name)
        return self._copies[name]

    def keep(self, jobs: Sequence[SlurmJob]) -> None:
        """What cannot be written now is written by a later call."""
        before, self._seen = self._seen, {job.id: (job.ticket, job.uid, job.run, job.submitted_s) for job in jobs}
        for job in (job for job in jobs if before.get(job.id) != self._seen[job.id]):
            # A task's own copy is preferred to its array's, so one that exists must be corrected.
            name, copy = job.id if self._copies.get(job.id) else copy_name(job), TicketCopy.of(job)
            if copy != self._copies.get(name):
                self._copies[name] = self._unwritten[name] = copy
        if before.keys() - self._seen.keys():
            kept = {name for job in jobs for name in (job.id, job.array)}
            self._copies = {name: it for name, it in self._copies.items() if name in kept}
            self._unwritten = {name: it for name, it in self._unwritten.items() if name in kept}
        for name, copy in list(islice(self._unwritten.items(), _WRITES_PER_TICK)):
            self._spool.write_ticket_copy(name, copy)
            del self._unwritten[name]

    def prepare(self, update: Update) -> None:
        """Stores the update's ticket. Unless this returns, the ticket must stay in AdminComment."""
        job = update.job
        if not update.ticket:
            return
        if (
            update.in_comment
            and update.gated is not False
            and replace(update.ticket, note=job.ticket.note) == job.ticket
        ):
            return  # only the note changes
        copy = TicketCopy.before(update)
        self._spool.write_ticket_copy(job.id, copy)
        self._copies[job.id] = copy
        self._unwritten.pop(job.id, None)
        self._seen[job.id] = None
