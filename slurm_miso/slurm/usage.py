"""Slice-time from slurmdbd's records. One compute slice for one hour is a slice-hour."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from slurm_miso.errors import MisoError
from slurm_miso.slurm.accounting import has_database
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.limits import mig_count


@dataclass(frozen=True)
class Usage:
    user: str | None
    account: str | None
    jobs: int
    slice_hours: float


def read_usage(slurm: SlurmCommands, since: datetime, until: datetime, by: set[str]) -> list[Usage]:
    """Largest first. Each run counts at its own size, and only with its part between the two times."""
    settings = slurm.settings()
    if not has_database(settings):
        raise MisoError("this cluster has no slurmdbd, so Slurm keeps no record of slice-time.")
    if "gres/mig" not in settings["AccountingStorageTRES"].split(","):
        raise MisoError("Slurm does not record slices. Add gres/mig to AccountingStorageTRES, and restart slurmctld.")
    listing = slurm.shell.run(
        *("sacct", "--allusers", "--allocations", "--duplicates", "--truncate", "--noheader", "--parsable2"),
        *(f"--starttime={since:%Y-%m-%dT%H:%M:%S}", f"--endtime={until:%Y-%m-%dT%H:%M:%S}"),
        "--format=JobIDRaw,ElapsedRaw,AllocTRES,User,Account",
        timeout_s=600,
    )
    seconds: defaultdict[tuple[str | None, str | None], int] = defaultdict(int)
    jobs = defaultdict(set)
    for row in (line.split("|", 4) for line in listing.splitlines()):
        if len(row) == 5 and (count := mig_count(row[2])):
            holder = row[3] if "user" in by else None, row[4] if "account" in by else None
            seconds[holder] += count * int(row[1])
            jobs[holder].add(row[0])
    largest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [Usage(*holder, len(jobs[holder]), round(seconds[holder] / 3600, 6)) for holder in largest_first]
