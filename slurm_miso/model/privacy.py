"""What Slurm's PrivateData hides from users, and how that is taken out of a text that a user will read (P16)."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

_VALUES = frozenset({"accounts", "jobs", "nodes", "partitions", "reservations", "usage", "users"})
_JOBS = re.compile(r"\b([Jj]obs?) (\d[\d_+]*(?:, \d[\d_+]*)*)(?!\w)")
_RESERVATION = re.compile(r"\bthe reservation (\S+?)(?=[.,;]?(?: |$))")


@dataclass(frozen=True)
class Privacy:
    hidden: frozenset[str] = frozenset()

    @classmethod
    def of(cls, settings: Mapping[str, str]) -> "Privacy":
        return cls(_VALUES.intersection(settings.get("PrivateData", "").lower().split(",")))

    @property
    def hides_jobs(self) -> bool:
        return "jobs" in self.hidden

    @property
    def hides_nodes(self) -> bool:
        return "nodes" in self.hidden

    def censored(self, text: str, may_name: Callable[[str], bool] = lambda _: False, own_reservation: str = "") -> str:
        """`may_name` says of a job id whether the reader may know of that job."""

        def jobs(found: re.Match[str]) -> str:
            return found[0] if all(map(may_name, found[2].split(", "))) else f"{found[1]} (hidden)"

        if self.hides_jobs:
            text = _JOBS.sub(jobs, text)
        if "reservations" in self.hidden:
            text = _RESERVATION.sub(lambda found: found[0] if found[1] == own_reservation else "a reservation", text)
        return text
