"""Finds the tickets of jobs whose `AdminComment` has none."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ticket_copy import TicketCopy


def with_copied_tickets(jobs: Iterable[SlurmJob], read: Callable[[str], TicketCopy | None]) -> tuple[SlurmJob, ...]:
    """A job that has no copy either keeps the ticket that was rebuilt from its GRES count."""

    def restored(job: SlurmJob) -> SlurmJob:
        for name in filter(None, (job.id, job.array)):
            copy = read(name)
            if copy and (ticket := copy.ticket_of(job)):
                return replace(job, ticket=ticket)
        return job

    return tuple(job if job.ticket_in_comment else restored(job) for job in jobs)
