"""Works out which limits on `gres/mig`, `gres/gpu` and wall time apply to a job, by Slurm's order of precedence.

For each kind of limit the first that is set wins: the partition's QOS, the job's QOS (first, with OverPartQOS), and
then the association. A job's usage still counts toward a group limit that is overridden for that job.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from slurm_miso.slurm.listings import parse_duration

_COMMON = ("GrpTRES", "MaxTRES", "MaxTRESPerNode", "MaxWall")
_BUDGETS = ("GrpTRESMins", "GrpTRESRunMins", "MaxTRESMins")
QOS_FIELDS = ("Name", "Flags", *_COMMON, "MaxTRESPU", "MaxTRESPA", *_BUDGETS, "MinTRES")
ASSOCIATION_FIELDS = ("Account", "User", "Partition", "ParentName", *_COMMON, *_BUDGETS)

Limits = Mapping[str, int]  # those that are set: "GrpTRES" is the one on gres/mig, and "GrpTRES gres/gpu" another
_Sources = list[tuple[str, Limits]]
GPU = "gres/gpu"
_TOTALS = ("GrpTRES", "MaxTRESPU", "MaxTRESPA")
_PER_JOB = ("MaxTRES", "MaxTRESPerNode")


@dataclass(frozen=True)
class JobLimits:
    totals: Mapping[str, int]  # the group limits that apply, by a readable name such as "QOS normal, user ann"
    charged_to: frozenset[str]
    most_compute: int | None
    max_wall_s: int | None


@dataclass(frozen=True)
class GpuLimits:
    totals: Mapping[str, int]  # in GPUs, by a name such as "gres/gpu of QOS normal, user ann"
    charged_to: frozenset[str]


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
            by_qos, by_association = self._sources(user, account, qos, partition)
            for kind, whose in _holders(user, account):
                binding, charged = _group_limits(by_qos, by_association, kind, whose)
                totals |= {name: limits[kind] for name, limits in binding}
                charged_to |= charged
            first = {kind: value for _, limits in reversed(by_qos + by_association) for kind, value in limits.items()}
            most += [first[kind] for kind in _PER_JOB if kind in first]
            walls += [first["MaxWall"]] if "MaxWall" in first else []
        ceiling = min([*most, *totals.values()], default=None)
        return JobLimits(totals, frozenset(charged_to), ceiling, min(walls, default=None))

    def on_gpus(
        self,
        user: str,
        account: str,
        qos: str,
        partitions: tuple[str, ...],
        tres: str = GPU,
        *,
        mig_overrides: bool = True,
    ) -> GpuLimits:
        """`tres` may have a type. With `mig_overrides`, a setting that also names gres/mig is left out."""
        totals: dict[str, int] = {}
        charged_to: set[str] = set()
        for partition in partitions:
            by_qos, by_association = self._sources(user, account, qos, partition)
            for kind, whose in _holders(user, account):
                key = f"{kind} {tres}"
                binding, charged = _group_limits(by_qos, by_association, key, whose)
                kept = ((name, it) for name, it in binding if not (mig_overrides and kind in it))
                totals |= {f"{tres} of {name}": it[key] for name, it in kept}
                charged_to |= {f"{tres} of {name}" for name in charged}
            for kind in _PER_JOB:  # a slice is at most one GPU, so only 0 stops it
                key = f"{kind} {tres}"
                name, limits = next((it for it in by_qos + by_association if key in it[1]), ("", {}))
                if limits.get(key) == 0 and not (mig_overrides and kind in limits):
                    totals[f"{tres} of {name}, for each job"] = 0
        return GpuLimits(totals, frozenset(charged_to))

    def on_gres(self, user: str, account: str, qos: str, partitions: tuple[str, ...], *, counts_slices: bool) -> str:
        """Names a limit that would mean something else if the job's GPU became a slice. Empty if there is none.

        Without `counts_slices`, the site does not mind that slices are left out of its totals of gres/gpu.
        """
        for partition in partitions:
            by_qos, by_association = self._sources(user, account, qos, partition)
            for name, limits in by_qos + by_association:
                for kind, _, tres in (key.partition(" ") for key in limits if "TRES" in key):
                    is_harmless = kind in _PER_JOB or (kind != "MinTRES" and not counts_slices)
                    if not (tres and is_harmless):
                        return f"{tres or 'gres/mig'} of {name}"
        return ""

    def _sources(self, user: str, account: str, qos: str, partition: str) -> tuple[_Sources, _Sources]:
        names = [self.partition_qos.get(partition, ""), qos][:: -1 if qos in self.over_partition else 1]
        by_qos = [(f"QOS {name}", self.qos[name]) for name in dict.fromkeys(names) if name in self.qos]
        return by_qos, list(self._association_chain(user.lower(), account.lower(), partition.lower()))

    def _association_chain(self, user: str, account: str, partition: str) -> Iterator[tuple[str, Limits]]:
        if own := next(
            (it for it in ((account, user, partition), (account, user, "")) if it in self.associations), None
        ):
            yield f"user {user} in account {account}{own[2] and f', partition {partition}'}", self.associations[own]
        while (account, "", "") in self.associations:
            yield f"account {account}", self.associations[account, "", ""]
            account = self.parents.get(account, "")


def _holders(user: str, account: str) -> Iterator[tuple[str, str]]:
    return zip(_TOTALS, ("", f", user {user}", f", account {account}"), strict=True)


def _group_limits(by_qos: _Sources, by_association: _Sources, key: str, whose: str) -> tuple[_Sources, set[str]]:
    """The sources whose limit binds the job, and the names of all those that it counts toward."""
    of_qos = [(name + whose, limits) for name, limits in by_qos if key in limits]
    of_associations = [(name, limits) for name, limits in by_association if key in limits]
    return of_qos[:1] or of_associations, {name for name, _ in of_qos + of_associations}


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
    for kind, text in row.items():
        names = re.findall(rf"(?:^|,)({GPU}(?::[^=,]+)?)=", text) if "TRES" in kind else ()
        values |= {f"{kind} {name.lower()}": tres_count(text, name) for name in names}
    values["MaxWall"] = parse_duration(row["MaxWall"])
    return {kind: value for kind, value in values.items() if value is not None}


def mig_count(tres: str) -> int | None:
    return tres_count(tres, "gres/mig")


def tres_count(tres: str, name: str) -> int | None:
    count = re.search(rf"(?:^|,){re.escape(name)}=(\d+)([KM]?)", tres)
    return int(count[1]) << {"": 0, "K": 10, "M": 20}[count[2]] if count else None
