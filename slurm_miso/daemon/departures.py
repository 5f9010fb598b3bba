"""Notes how each MIG job ended, since slurmctld forgets that within minutes and not every site has slurmdbd."""

from collections.abc import Iterable, Iterator

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.daemon_status import Event
from slurm_miso.model.endings import ENDED
from slurm_miso.model.ledger import Ledger
from slurm_miso.slurm import Slurm

_BATCH_S = 20  # `explain` asks Slurm itself in the meantime


class Departures:
    def __init__(self, slurm: Slurm, ledger: Ledger) -> None:
        self._slurm, self._asked_s = slurm, 0.0
        self._since = {job_id: record.since for job_id, record in ledger.jobs.items()}
        self._gone: dict[str, int] = {}

    def events(self, jobs: Iterable[SlurmJob], now_s: float) -> Iterator[tuple[str, int, Event]]:
        """Each is a job's id, its `Ticket.since`, and its last event."""
        # The tasks of a cancelled array can be too many to write a file for each.
        since = {job.id: job.ticket.since for job in jobs if job.run or not job.gated or job.place or "_" not in job.id}
        self._gone |= {job_id: self._since[job_id] for job_id in self._since.keys() - since.keys()}
        self._since = since
        if self._gone and now_s > self._asked_s + _BATCH_S:
            self._asked_s = now_s
            endings, gone, self._gone = self._slurm.endings(self._gone), self._gone, {}
            for job_id, ending in endings.items():
                yield job_id, gone[job_id], Event(ending.end_s, f"{ENDED}: {ending}")
