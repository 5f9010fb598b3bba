"""A Slurm reservation, of whole nodes, of some cores, or of licences alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Reservation:
    name: str
    active: bool
    end_s: int
    nodes: tuple[str, ...]
    holds_licence: bool  # the gate's
    start_s: int = 0
    flags: frozenset[str] = frozenset()
    cores: Mapping[str, int] = field(default_factory=dict)  # by node, if it holds cores and not whole nodes
    # Who may use it. These are read only for a magnetic reservation, which jobs enter without naming it.
    uids: frozenset[int] | None = None
    barred_uids: frozenset[int] = frozenset()
    accounts: frozenset[str] | None = None
    barred_accounts: frozenset[str] = frozenset()

    def attracts(self, uid: int, account: str) -> bool:
        """Slurm has the last word for a job whose account is not known."""
        is_user_let_in = uid not in self.barred_uids and (self.uids is None or uid in self.uids)
        is_account_let_in = account not in self.barred_accounts and (self.accounts is None or account in self.accounts)
        return "MAGNETIC" in self.flags and self.active and is_user_let_in and (is_account_let_in or not account)
