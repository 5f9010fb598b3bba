"""Slice-time from slurmdbd's records. One compute slice for one hour is a slice-hour."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from slurm_miso.errors import MisoError
from slurm_miso.slurm.accounting import has_database
from slurm_miso.slurm.commands import SlurmCommands
from slurm_miso.slurm.limits import mig_count
from slurm_miso.slurm.shell import Shell


@dataclass(frozen=True)
class Usage:
    user: str | None
    account: str | None
    jobs: int
    slice_hours: float


def records_between(shell: Shell, since: datetime, until: datetime, fields: str, *filters: str) -> Iterator[list[str]]:
    """The fields of each run, with its times cut to the period."""
    listing = shell.run(
        *("sacct", "--allocations", "--duplicates", "--truncate", "--noheader", "--parsable2", *filters),
        *(f"--starttime={since:%Y-%m-%dT%H:%M:%S}", f"--endtime={until:%Y-%m-%dT%H:%M:%S}", f"--format={fields}"),
        timeout_s=600,
    )
    bars = fields.count(",")
    return (row for line in listing.splitlines() if len(row := line.split("|", bars)) == bars + 1)


def read_usage(slurm: SlurmCommands, since: datetime, until: datetime, by: set[str]) -> list[Usage]:
    """Largest first. Each run counts at its own size, and only with its part between the two times."""
    settings = slurm.settings()
    if not has_database(settings):
        raise MisoError("this cluster has no slurmdbd, so Slurm keeps no record of slice-time.")
    if "gres/mig" not in settings["AccountingStorageTRES"].split(","):
        raise MisoError("Slurm does not record slices. Add gres/mig to AccountingStorageTRES, and restart slurmctld.")
    seconds: defaultdict[tuple[str | None, str | None], int] = defaultdict(int)
    jobs = defaultdict(set)
    for row in records_between(slurm.shell, since, until, "JobIDRaw,ElapsedRaw,AllocTRES,User,Account", "--allusers"):
        if count := mig_count(row[2]):
            holder = row[3] if "user" in by else None, row[4] if "account" in by else None
            seconds[holder] += count * int(row[1])
            jobs[holder].add(row[0])
    largest_first = sorted(seconds, key=seconds.__getitem__, reverse=True)
    return [Usage(*holder, len(jobs[holder]), round(seconds[holder] / 3600, 6)) for holder in largest_first]
