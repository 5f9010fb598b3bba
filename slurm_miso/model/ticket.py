"""The ticket: slurm-miso's record of a job, kept in its `AdminComment`, which the job's owner cannot edit.

    slurm-miso: waiting for a slice miso[v=1,ask=20gb,since=1700000000,wrapped=1]

`prolog_epilog/slurm_miso.lua` writes the first one. Admission adds the run and the place, and moves the ticket to the
spool, because sites keep their own records in a running job's `AdminComment`. See `ticket_copy`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import quote, unquote

from msgspec import Struct

from slurm_miso.model.geometry import Place

VERSION = 1
CALIBRATION = "slurm-miso-calibrate"  # a job of this name gets exactly the size that it requests
LOG_OPENED_BY_US = "ours"  # it is open for appending only so that it survives a resize, and the hooks truncate it
_TICKET = re.compile(r"(?:slurm-miso: (?P<note>[^\[\]]*?) )?miso\[v=1,(?P<fields>[\w.,=+-]*)\]")


class Assignment(Struct, frozen=True):
    run: int  # the job's restart count in Slurm; the assignment is valid only for that run
    place: Place


class Budget(Struct, frozen=True):
    """How the job's time limit was computed when the daemon last set it."""

    left_s: int  # the time left at the start of this run, measured on the size that `--time` refers to
    relative_speed: float  # how much of `left_s` is used by one second on the assigned slice
    limit_s: int  # the limit that the daemon set, kept to detect a later change by someone else
    full_s: int = 0  # all of the job's `--time`, measured as `left_s` is; 0 if an earlier release admitted the job


class OwnRequest(Struct, frozen=True):
    """What a `gpu:1` job asked for, before the daemon gave it a slice. The first three are as squeue shows them."""

    per_node: str = ""
    per_job: str = ""
    per_task: str = ""
    limit_s: int | None = None
    replaced_s: int = 0  # when it was given the slice


@dataclass(frozen=True, slots=True)
class Ticket:
    request: str  # "any", "3", "20gb" or "3g.20gb"
    since: int  # the time of the first submission; Slurm resets its own SubmitTime at a requeue
    wrapped: bool = False  # the batch script mentions `slurm-miso run`
    timed: bool = False  # the owner gave --time
    array_limit: int = 0  # the array's % limit at submission
    # "append" or "truncate" from --open-mode, or LOG_OPENED_BY_US. Empty means the cluster's default.
    log: str = ""
    nodelist: str = ""  # the one node of the owner's --nodelist, which admission overwrites
    name: str = ""  # the start of the job's name, reduced to safe characters
    similar_digest: str = ""  # a digest of the job's name, directory and script, ignoring any numbers in them
    exact_digest: str = ""  # the same digest, including the numbers
    assignment: Assignment | None = None
    budget: Budget | None = None
    own_nice: int | None = None  # the job's original nice value, while the daemon has replaced it
    note: str = ""  # for people who read squeue
    rebuilt: bool = False  # the first ticket was lost, and this one was made from the job's `mig` count
    claims: bool = False  # the job was admitted to wait in Slurm's queue, and its place may not be free yet
    routed: str = ""  # for a job that asked for `gpu`: the type that it named, or "gpu" if it named none
    card: str = ""  # the type of `gpu` that the job's node must have
    # How many times the script calls the wrapper, if nothing else in it can use the GPU, and otherwise 0.
    programs: int = 0
    below_request: bool = False  # the assigned slice has less memory than the job asked for, or than its default
    own: OwnRequest | None = None  # for a job that Slurm can have back; `similar_digest` is then that of its kind
    proved_peak_mib: int = 0  # with `own`: the GPU memory that jobs of its kind have used
    held: bool = False  # the daemon holds the job, because slurm.conf has lost the gate
    cleared_gres: tuple[str, ...] = ()  # the job's other GRES, which Slurm lacks between the two edits of an admission

    @property
    def asked_for_whole_gpu(self) -> bool:
        """Without `own`, an earlier release has routed the job as it was submitted."""
        return bool(self.routed) and self.request == "any"

    def place_in(self, run: int) -> Place | None:
        return self.assignment.place if self.assignment and self.assignment.run == run else None


@lru_cache(maxsize=1 << 15)  # a tick reads the same comments as the last
def read_ticket(comment: str) -> Ticket | None:
    """Returns None if the comment has no valid ticket, as for a job that requested no slice."""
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
        budget = None
        if "left" in fields:
            full_s = int(fields.get("full", 0))
            budget = Budget(int(fields["left"]), float(fields["pace"]), int(fields["limit"]), full_s)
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
            rebuilt="rebuilt" in fields,
            routed=fields.get("routed", ""),
            card=fields.get("card", ""),
            claims="claims" in fields,
            programs=int(fields.get("programs", 0)),
            below_request="below" in fields,
            own=_read_own_request(fields) if "own" in fields else None,
            proved_peak_mib=int(fields.get("peak", 0)),
            held="held" in fields,
            cleared_gres=tuple(_unescaped(fields["gres"]).split(",")) if "gres" in fields else (),
        )
    except (KeyError, ValueError):
        return None


def _read_own_request(fields: Mapping[str, str]) -> OwnRequest:
    per_node, per_job, per_task = _unescaped(fields["own"]).split(";")
    return OwnRequest(per_node, per_job, per_task, int(fields["own_limit"]) or None, int(fields["at"]))


def _own_request_fields(own: OwnRequest) -> dict[str, object]:
    escaped = _escaped(f"{own.per_node};{own.per_job};{own.per_task}")
    return {"own": escaped, "own_limit": own.limit_s or 0, "at": own.replaced_s}


def _escaped(tres: str) -> str:
    """A ticket cannot hold the punctuation of a TRES, so it is escaped as in a URL, with + for %."""
    return quote(tres, safe="").replace("%", "+")


def _unescaped(text: str) -> str:
    return unquote(text.replace("+", "%"))


def write_ticket(ticket: Ticket, comment: str = "") -> str:
    """Replaces the ticket in the comment, and keeps any text that the site has put there."""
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
        "rebuilt": int(ticket.rebuilt),
        "routed": ticket.routed,
        "card": ticket.card,
        "claims": int(ticket.claims),
        "programs": ticket.programs,
        "below": int(ticket.below_request),
        "peak": ticket.proved_peak_mib,
        "held": int(ticket.held),
        "gres": _escaped(",".join(ticket.cleared_gres)),
    }
    fields |= {key: value for key, value in options.items() if value}
    if ticket.assignment:
        place = ticket.assignment.place
        fields |= {"run": ticket.assignment.run, "node": place.node, "gpu": place.gpu}
        fields |= {"profile": place.profile, "start": place.start}
        fields |= {"mps": place.cap, "part": place.part} if place.shared else {}
    if ticket.budget:
        fields |= {"left": ticket.budget.left_s, "pace": ticket.budget.relative_speed, "limit": ticket.budget.limit_s}
        fields |= {"full": ticket.budget.full_s} if ticket.budget.full_s else {}
    if ticket.own:
        fields |= _own_request_fields(ticket.own)
    if ticket.own_nice is not None:
        fields["nice"] = ticket.own_nice
    text = f"miso[{','.join(f'{key}={value}' for key, value in fields.items())}]"
    if ticket.note:
        text = f"slurm-miso: {as_note(ticket.note)} {text}"
    return f"{without_ticket(comment)} {text}".strip()


def without_ticket(comment: str) -> str:
    """The site's own text."""
    return _TICKET.sub("", comment).strip()


def rebuilt_ticket(compute: int, submitted_s: int, required_nodes: str) -> Ticket:
    """A ticket for a job that has lost its own. A plain `--gres=mig` has the count 1, and needs the default memory."""
    nodelist = required_nodes if re.fullmatch(r"[\w.-]+", required_nodes) else ""
    return Ticket(str(compute) if compute > 1 else "any", submitted_s, nodelist=nodelist, rebuilt=True)


def as_note(text: str) -> str:
    """Removes the brackets and line breaks that a ticket's note cannot contain."""
    return " ".join(re.sub(r"[\[\]]", " ", text).split())
