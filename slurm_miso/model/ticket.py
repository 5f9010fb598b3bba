"""The ticket: what the gate and the daemon write about a job in its `AdminComment`, which its owner cannot edit.

    slurm-miso: waiting for a slice miso[v=1,ask=20gb,since=1700000000,wrapped=1]

`prolog_epilog/slurm_miso.lua` writes the first one. Admission adds the run and the place.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from msgspec import Struct

from slurm_miso.model.geometry import Place

VERSION = 1
CALIBRATION = "slurm-miso-calibrate"  # a job of this name gets the very size that it asks for
_TICKET = re.compile(r"(?:slurm-miso: (?P<note>[^\[\]]*?) )?miso\[v=1,(?P<fields>[\w.,=+-]*)\]")


class Assignment(Struct, frozen=True):
    run: int  # the job's restart count in Slurm; an assignment is good for that run alone
    place: Place


class Budget(Struct, frozen=True):
    """What the job's time limit stood for when we last set it."""

    left_s: int  # on the size that `--time` refers to, at the start of the assignment's run
    relative_speed: float  # seconds of that budget which one second on the assigned slice uses
    limit_s: int  # the limit that we set, so that another's edit of it shows


@dataclass(frozen=True, slots=True)
class Ticket:
    request: str  # "any", "3", "20gb" or "3g.20gb"
    since: int  # the first submission, which Slurm forgets at a requeue
    wrapped: bool = False  # its script mentions `slurm-miso run`
    timed: bool = False  # its owner gave --time
    array_limit: int = 0  # its array's % limit when it was submitted
    log: str = ""  # "append" or "truncate" where the job chose, else the cluster's default holds
    nodelist: str = ""  # the one node of the owner's --nodelist, which admission overwrites
    name: str = ""  # the start of its name, in harmless characters
    similar_digest: str = ""  # a digest of its name, directory and script with their numbers left out
    exact_digest: str = ""  # and one with the numbers in
    assignment: Assignment | None = None
    budget: Budget | None = None
    own_nice: int | None = None  # set while ours stands in for the job's own
    note: str = ""  # for people who read squeue

    def place_in(self, run: int) -> Place | None:
        return self.assignment.place if self.assignment and self.assignment.run == run else None


@lru_cache(maxsize=1 << 15)  # a tick reads the same comments as the last
def read_ticket(comment: str) -> Ticket | None:
    """None for a job that asked for no slice."""
    match = _TICKET.search(comment)
    if not match:
        return None
    try:
        fields = dict(field.split("=") for field in match["fields"].split(","))
        assignment = None
        if "run" in fields:
            where = fields["node"], int(fields["gpu"]), fields["profile"], int(fields["start"])
            place = Place(*where, "mps" in fields, int(fields.get("mps", 100)), fields.get("part", ""))
            assignment = Assignment(int(fields["run"]), place)
        budget = Budget(int(fields["left"]), float(fields["pace"]), int(fields["limit"])) if "left" in fields else None
        return Ticket(
            request=fields["ask"],
            since=int(fields["since"]),
            wrapped="wrapped" in fields,
            timed="timed" in fields,
            array_limit=int(fields.get("at_once", 0)),
            log=fields.get("log", ""),
            nodelist=fields.get("nodelist", ""),
            name=fields.get("name", ""),
            similar_digest=fields.get("like", ""),
            exact_digest=fields.get("same", ""),
            assignment=assignment,
            budget=budget,
            own_nice=int(fields["nice"]) if "nice" in fields else None,
            note=match["note"] or "",
        )
    except (KeyError, ValueError):
        return None


def write_ticket(ticket: Ticket, comment: str = "") -> str:
    """The comment with this ticket in place of its old one. The site's own text stays."""
    fields: dict[str, object] = {"v": VERSION, "ask": ticket.request, "since": ticket.since}
    options = {
        "wrapped": int(ticket.wrapped),
        "timed": int(ticket.timed),
        "at_once": ticket.array_limit,
        "log": ticket.log,
        "nodelist": ticket.nodelist,
        "name": ticket.name,
        "like": ticket.similar_digest,
        "same": ticket.exact_digest,
    }
    fields |= {key: value for key, value in options.items() if value}
    if ticket.assignment:
        place = ticket.assignment.place
        fields |= {"run": ticket.assignment.run, "node": place.node, "gpu": place.gpu}
        fields |= {"profile": place.profile, "start": place.start}
        fields |= {"mps": place.cap, "part": place.part} if place.shared else {}
    if ticket.budget:
        fields |= {"left": ticket.budget.left_s, "pace": ticket.budget.relative_speed, "limit": ticket.budget.limit_s}
    if ticket.own_nice is not None:
        fields["nice"] = ticket.own_nice
    text = f"miso[{','.join(f'{key}={value}' for key, value in fields.items())}]"
    if ticket.note:
        text = f"slurm-miso: {as_note(ticket.note)} {text}"
    return f"{_TICKET.sub('', comment).strip()} {text}".strip()


def as_note(text: str) -> str:
    """The text as a ticket can hold it."""
    return " ".join(re.sub(r"[\[\]]", " ", text).split())
