"""Works out which limits on `gres/mig` and wall time apply to a job, by Slurm's order of precedence.

For each kind of limit the first that is set wins: the partition's QOS, the job's QOS (first, with OverPartQOS), and
then the association. A job's usage still counts toward a group limit that is overridden for that job.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from slurm_miso.slurm.listings import parse_duration

_COMMON = ("GrpTRES", "MaxTRES", "MaxTRESPerNode", "MaxWall")
QOS_FIELDS = ("Name", "Flags", *_COMMON, "MaxTRESPU", "MaxTRESPA")
ASSOCIATION_FIELDS = ("Account", "User", "Partition", "ParentName", *_COMMON)

Limits = Mapping[str, int]  # the limits that are set, by their names in sacctmgr


@dataclass(frozen=True)
class JobLimits:
    totals: Mapping[str, int]  # the group limits that apply, by a readable name such as "QOS normal, user ann"
    charged_to: frozenset[str]
    most_compute: int | None
    max_wall_s: int | None


@dataclass(frozen=True)
class AccountingLimits:
    qos: Mapping[str, Limits] = field(default_factory=dict)
    over_partition: frozenset[str] = frozenset()
    partition_qos: Mapping[str, str] = field(default_factory=dict)
    associations: Mapping[tuple[str, str, str], Limits] = field(default_factory=dict)  # by account, user, partition
    parents: Mapping[str, str] = field(default_factory=dict)

    def for_job(self, user: str, account: str, qos: str, partitions: tuple[str, ...]) -> JobLimits:
        """A job that names several partitions may start in any of them, so the limits of all of them apply."""
        totals: dict[str, int] = {}
        charged_to, most, walls = set(), [], []
        for partition in partitions:
            names = [self.partition_qos.get(partition, ""), qos][:: -1 if qos in self.over_partition else 1]
            by_qos = [(f"QOS {name}", self.qos[name]) for name in dict.fromkeys(names) if name in self.qos]
            by_association = list(self._association_chain(user.lower(), account.lower(), partition.lower()))
            for kind, whose in (
                ("GrpTRES", ""),
                ("MaxTRESPU", f", user {user}"),
                ("MaxTRESPA", f", account {account}"),
            ):
                of_qos = [(name + whose, limits[kind]) for name, limits in by_qos if kind in limits]
                of_associations = [(name, limits[kind]) for name, limits in by_association if kind in limits]
                totals |= dict(of_qos[:1] or of_associations)
                charged_to |= {name for name, _ in of_qos + of_associations}
            first = {kind: value for _, limits in reversed(by_qos + by_association) for kind, value in limits.items()}
            most += [first[kind] for kind in ("MaxTRES", "MaxTRESPerNode") if kind in first]
            walls += [first["MaxWall"]] if "MaxWall" in first else []
        ceiling = min([*most, *totals.values()], default=None)
        return JobLimits(totals, frozenset(charged_to), ceiling, min(walls, default=None))

    def _association_chain(self, user: str, account: str, partition: str) -> Iterator[tuple[str, Limits]]:
        if own := next(
            (it for it in ((account, user, partition), (account, user, "")) if it in self.associations), None
        ):
            yield f"user {user} in account {account}{own[2] and f', partition {partition}'}", self.associations[own]
        while (account, "", "") in self.associations:
            yield f"account {account}", self.associations[account, "", ""]
            account = self.parents.get(account, "")


def parse_limits(qos_listing: str, association_listing: str, partition_qos: Mapping[str, str]) -> AccountingLimits:
    qos, associations = _rows(qos_listing, QOS_FIELDS), _rows(association_listing, ASSOCIATION_FIELDS)
    return AccountingLimits(
        qos={row["Name"]: _limits(row) for row in qos},
        over_partition=frozenset(row["Name"] for row in qos if "OverPartQOS" in row["Flags"]),
        partition_qos=partition_qos,
        associations={
            (row["Account"].lower(), row["User"].lower(), row["Partition"].lower()): _limits(row)
            for row in associations
        },
        parents={row["Account"].lower(): row["ParentName"].lower() for row in associations if not row["User"]},
    )


def _rows(listing: str, fields: tuple[str, ...]) -> list[dict[str, str]]:
    rows = (line.split("|") for line in listing.splitlines())
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]


def _limits(row: Mapping[str, str]) -> Limits:
    values = {kind: mig_count(text) for kind, text in row.items() if "TRES" in kind}
    values["MaxWall"] = parse_duration(row["MaxWall"])
    return {kind: value for kind, value in values.items() if value is not None}


def mig_count(tres: str) -> int | None:
    count = re.search(r"(?:^|,)gres/mig=(\d+)([KM]?)", tres)
    return int(count[1]) << {"": 0, "K": 10, "M": 20}[count[2]] if count else None
