"""Parses `scontrol --oneliner show reservation`."""

import grp
import pwd
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from slurm_miso.model import hostlist
from slurm_miso.model.cluster import LICENCE
from slurm_miso.model.reservation import Reservation


def reservation_of(line: str) -> Reservation:
    fields = {name: value.replace("(null)", "") for name, value in reversed(re.findall(r"(\w+)=(\S*)", line))}
    reservation = Reservation(
        name=fields["ReservationName"],
        active=fields["State"] == "ACTIVE",
        end_s=int(fields["EndTime"]),
        nodes=hostlist.expand(fields["Nodes"]),
        holds_licence=LICENCE in re.split(r"[,;:]", fields["Licenses"]),
        start_s=int(fields["StartTime"]),
        flags=frozenset(_listed(fields, "Flags")),
        cores={node: _count(ids) for node, ids in re.findall(r"NodeName=(\S+) +CoreIDs=([\d,-]+)", line)},
    )
    return _with_access(reservation, fields) if "MAGNETIC" in reservation.flags else reservation


def _listed(fields: Mapping[str, str], name: str) -> list[str]:
    return [it for it in fields.get(name, "").split(",") if it]


def _count(ranges: str) -> int:
    return sum(int(it.rpartition("-")[2]) - int(it.partition("-")[0]) + 1 for it in ranges.split(","))


def _with_access(reservation: Reservation, fields: Mapping[str, str]) -> Reservation:
    users, groups, accounts = (_listed(fields, name) for name in ("Users", "Groups", "Accounts"))
    let_in = [name for name in users if not name.startswith("-")]
    return replace(
        reservation,
        uids=frozenset({*_uids(let_in), *_members(groups)}) if let_in or groups else None,
        barred_uids=frozenset(_uids(name[1:] for name in users if name.startswith("-"))),
        accounts=frozenset(name for name in accounts if not name.startswith("-")) or None,
        barred_accounts=frozenset(name[1:] for name in accounts if name.startswith("-")),
    )


def _uids(users: Iterable[str]) -> Iterator[int]:
    for name in users:
        with suppress(KeyError):
            yield int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid


def _members(groups: Iterable[str]) -> Iterator[int]:
    for name in groups:
        with suppress(KeyError):
            group = grp.getgrnam(name)
            yield from _uids(group.gr_mem)
            yield from (user.pw_uid for user in pwd.getpwall() if user.pw_gid == group.gr_gid)
