"""Notes how each MIG job ended, since slurmctld forgets that within minutes and not every site has slurmdbd."""

from collections.abc import Iterable, Iterator

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.daemon_status import Event
from slurm_miso.model.endings import ENDED
from slurm_miso.model.ledger import Ledger
from slurm_miso.slurm import Slurm

_BATCH_S = 20  # `explain` asks Slurm itself in the meantime
_Known = tuple[int, int | None]  # a job's `Ticket.since`, and its owner


class Departures:
    def __init__(self, slurm: Slurm, ledger: Ledger) -> None:
        self._slurm, self._asked_s = slurm, 0.0
        self._since: dict[str, _Known] = {job_id: (record.since, None) for job_id, record in ledger.jobs.items()}
        self._gone: dict[str, _Known] = {}

    def events(self, jobs: Iterable[SlurmJob], now_s: float) -> Iterator[tuple[str, int, int | None, Event]]:
        """Each is a job's id, its `Ticket.since`, its owner if that is known, and its last event."""
        # The tasks of a cancelled array can be too many to write a file for each.
        notable = (job for job in jobs if job.run or not job.gated or job.place or "_" not in job.id)
        since: dict[str, _Known] = {job.id: (job.ticket.since, job.uid) for job in notable}
        self._gone |= {job_id: self._since[job_id] for job_id in self._since.keys() - since.keys()}
        self._since = since
        if self._gone and now_s > self._asked_s + _BATCH_S:
            self._asked_s = now_s
            endings, gone, self._gone = self._slurm.endings(self._gone), self._gone, {}
            for job_id, ending in endings.items():
                yield job_id, *gone[job_id], Event(ending.end_s, f"{ENDED}: {ending}")
