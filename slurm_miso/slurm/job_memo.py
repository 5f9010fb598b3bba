"""Parses only those lines of the job listing that have changed since the last tick. In a long queue, few have."""

from collections.abc import Sequence

from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.precedence import Precedence
from slurm_miso.slurm import listings
from slurm_miso.slurm.listings import SEPARATOR, Row


class JobMemo:
    def __init__(self) -> None:
        self._fields: Sequence[str] = ()
        self._rows: dict[str, Row | None] = {}  # by line
        self._precedence: Precedence | None = None
        self._limits: dict[str, Sequence[str]] = {}  # by the id of a job or an array
        self._jobs: dict[str, tuple[Row, SlurmJob | None]] = {}  # by job id

    def rows_of(self, listing: str, fields: Sequence[str]) -> list[Row]:
        known = self._rows if fields == self._fields else {}
        lines = listing.split(f"{SEPARATOR}\n")
        self._fields = fields
        self._rows = {line: known.get(line) or listings.row_of(line, fields) for line in lines}
        return [row for row in self._rows.values() if row]

    def jobs_of(self, rows: Sequence[Row], limits: Sequence[Sequence[str]], precedence: Precedence) -> list[SlurmJob]:
        by_id: dict[str, Sequence[str]] = {}
        for limit in limits:
            by_id[limit[0]] = (*by_id.get(limit[0], ()), *limit[1:])
        edited = {job_id for job_id, _ in by_id.items() ^ self._limits.items()}
        known = self._jobs if precedence == self._precedence else {}
        kept, stale = {}, []
        for row in rows:
            job_id = row["JobArrayID"]
            before = known.get(job_id)
            if before and before[0] is row and not (edited and job_id.partition("_")[0] in edited):
                kept[job_id] = before
            else:
                kept[job_id] = row, None
                stale.append(row)
        needed = {row["JobArrayID"].partition("_")[0] for row in stale}
        for job in listings.jobs_of(stale, [limit for limit in limits if limit[0] in needed], precedence):
            kept[job.id] = kept[job.id][0], job
        self._jobs, self._limits, self._precedence = kept, by_id, precedence
        return [job for _, job in kept.values() if job]
