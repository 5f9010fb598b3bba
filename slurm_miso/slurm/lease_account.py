"""The account that pays for the leases. It must be one that no researcher's fair share depends on."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from slurm_miso.slurm.shell import Shell

OWN_ACCOUNT = "slurm-miso"
LIMITS = ("MaxJobs", "MaxSubmit", "GrpJobs", "GrpSubmit", "GrpTRES")
_TERMS = ("Partition", "QOS", "DefaultQOS", *LIMITS)  # what the site has granted the user, and a new account keeps
_FIELDS = ("Account", "User", "ParentName", *_TERMS)
_TIMEOUT_S = 10
_SPREADING_S, _POLL_S = 5, 0.1
Association = Mapping[str, str]


@dataclass(frozen=True)
class LeaseAccounts:
    cluster: str
    user: str
    given: str  # `lease_account`, or else the user's default account; empty if it has none
    is_named: bool  # by `lease_account`
    associations: tuple[Association, ...]  # all of the cluster's

    @classmethod
    def read(cls, shell: Shell, cluster: str, user: str, lease_account: str) -> "LeaseAccounts":
        where = f"cluster={cluster}"
        defaults = (it["DefaultAccount"] for it in show(shell, "user", ("DefaultAccount",), f"name={user}", where))
        given = lease_account.lower() or next(defaults, "")
        return cls(cluster, user, given, bool(lease_account), tuple(show(shell, "associations", _FIELDS, where)))

    @property
    def chosen(self) -> str:
        keeps_given = self.is_named and not self.is_shared(self.given)
        return OWN_ACCOUNT if self.held_in(OWN_ACCOUNT) and not keeps_given else self.given

    @property
    def default_qos(self) -> str:
        """Slurm takes an association's only QOS for its default one."""
        for association in self.held_in(self.chosen):
            allowed = association["QOS"].split(",")
            return association["DefaultQOS"] or (allowed[0] if len(allowed) == 1 else "") or "normal"
        return "normal"

    def held_in(self, account: str) -> list[Association]:
        return [it for it in self.associations if (it["Account"], it["User"]) == (account, self.user)]

    def is_shared(self, account: str) -> bool:
        """Whether the user's jobs in the account add to the usage of one that has other users, at any depth."""
        if not self.held_in(account):
            return False
        parents = {it["Account"]: it["ParentName"] for it in self.associations if not it["User"]}

        def topmost(name: str) -> str:
            while parents.get(name, "") not in ("", "root"):
                name = parents[name]
            return name

        of_others = {it["Account"] for it in self.associations if it["User"] not in ("", "root", self.user)}
        return account != "root" and topmost(account) in map(topmost, of_others)

    def commands(self) -> list[list[str]]:
        """Those that give the user the account `slurm-miso`, on the terms that it has in its present one."""
        add, where = ["sacctmgr", "-i", "add"], f"cluster={self.cluster}"
        commands = []
        if not any(it["Account"] == OWN_ACCOUNT for it in self.associations):
            commands.append([*add, "account", OWN_ACCOUNT, where, "parent=root", "fairshare=0"])
        for association in self.held_in(self.given) or [{}]:
            terms = (f"{name}={association[name]}" for name in _TERMS if association.get(name))
            commands.append([*add, "user", self.user, where, f"account={OWN_ACCOUNT}", *terms])
        return commands


def add_own_account(shell: Shell, accounts: LeaseAccounts) -> None:
    """slurmctld hears of it a moment after slurmdbd, and would refuse a lease until then."""
    for command in accounts.commands():
        shell.run(*command, timeout_s=_TIMEOUT_S)
    query = "scontrol", "--oneliner", "show", "assoc_mgr", f"accounts={OWN_ACCOUNT}", "flags=assoc"
    deadline = time.monotonic() + _SPREADING_S
    while f"UserName={accounts.user}(" not in shell.run(*query) and time.monotonic() < deadline:
        time.sleep(_POLL_S)


def admits(partition: Mapping[str, str], account: str) -> bool:
    """`partition` is a record of `scontrol show partition`."""
    allowed = partition.get("AllowAccounts", "ALL").split(",")
    return ("ALL" in allowed or account in allowed) and account not in partition.get("DenyAccounts", "").split(",")


def show(shell: Shell, what: str, fields: Sequence[str], *where: str) -> list[dict[str, str]]:
    listing = shell.run("sacctmgr", "-nP", "show", what, *where, f"format={','.join(fields)}", timeout_s=_TIMEOUT_S)
    rows = (line.split("|") for line in listing.splitlines())
    return [dict(zip(fields, row, strict=True)) for row in rows if len(row) == len(fields)]
