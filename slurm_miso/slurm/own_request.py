"""The edit that gives a waiting `gpu:1` job a slice, and the one that gives it its own request back.

The daemon and the nodes both make the second, so that neither has to be alive for the other.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress

from slurm_miso.errors import MisoError
from slurm_miso.model.cluster import LICENCE
from slurm_miso.model.one_gpu_job import OPT_OUT
from slurm_miso.model.ticket import OwnRequest, Ticket, read_ticket, without_ticket
from slurm_miso.slurm import listings
from slurm_miso.slurm.gpu_options import excluded_nodes
from slurm_miso.slurm.shell import Shell

MARKER = "[slurm-miso]"  # Slurm gives the prolog a job's Comment, and not its GRES
# The owner's own text comes last, where it cannot be taken for another field.
_FIELDS = ("JobArrayID", "State", "RestartCnt", "TimeLimit", "Licenses", "tres-per-node", "admin_comment", "Comment")
_GPU = re.compile(r"(gres[:/])?gpu\b")
_TIMEOUT_S = 10
# Slurm delays a requeued job by two minutes, unless its start is still in the future when its epilog ends.
_RESTART = "now+2"


def without_gpu(tres: str) -> list[str]:
    return [entry for entry in tres.split(",") if entry and not _GPU.match(entry)]


def replace_with_slice(shell: Shell, job_id: str, own: OwnRequest, edits: Mapping[str, str], nodelist: str) -> bool:
    """`edits` give the job its slice. Returns False, and changes nothing, if the job is no longer as it was seen."""
    row = _row(shell, job_id)
    if not row or row["State"] != "PENDING" or OPT_OUT in row["Comment"]:
        return False
    if (row["tres-per-node"], listings.parse_duration(row["TimeLimit"])) != (own.per_node, own.limit_s):
        return False
    cleared = {name: ",".join(without_gpu(tres)) for name, tres in _other_tres(own).items()}
    try:
        edit_pending(shell, job_id, {**edits, **cleared, "Comment": f"{row['Comment']} {MARKER}".lstrip()})
    except MisoError:
        # Slurm has set the node by the time that it refuses a GRES. An edit that only timed out may have landed.
        with suppress(MisoError):
            now = _row(shell, job_id)
            if now and (now["State"], now["tres-per-node"]) == ("PENDING", own.per_node):
                edit_pending(shell, job_id, {"ReqNodeList": nodelist})
        raise
    return True


def give_back(shell: Shell, job_id: str, ticket: Ticket) -> bool:
    """Returns False if there is nothing to do, because the job has ended, has started, or has its request already."""
    row, own = _row(shell, job_id), ticket.own
    if not (own and row and "mig" in row["tres-per-node"]):
        return False
    was_requeued = ticket.place_in(int(row["RestartCnt"])) is None
    if row["State"] == "RUNNING" or not (was_requeued or row["State"] == "PENDING"):
        return False
    edits = {
        "TresPerNode": own.per_node,
        **_other_tres(own),
        "ReqNodeList": ticket.nodelist,
        "AdminComment": without_ticket(row["admin_comment"]),
        "Comment": row["Comment"].replace(MARKER, "").rstrip(),
    }
    if own.limit_s and ticket.budget and (limit_s := listings.parse_duration(row["TimeLimit"])):
        edits["TimeLimit"] = str(_own_limit_s(own.limit_s, ticket.budget.limit_s, limit_s) // 60)
    if ticket.own_nice is not None:
        edits["Nice"] = str(ticket.own_nice)
    if LICENCE in row["Licenses"]:  # a prolog that fails adds it
        edits["Licenses"] = ",".join(it for it in re.findall(r"[^,;]+", row["Licenses"]) if not it.startswith(LICENCE))
    if was_requeued:
        edits["StartTime"] = _RESTART
    edit_pending(shell, job_id, edits)
    return True


def waiting_for_slices(shell: Shell) -> Iterator[tuple[str, Ticket]]:
    """The pending jobs that have been given a slice in place of their own request."""
    fields = "JobArrayID", "admin_comment"
    options = "--noheader", "--all", "--array", "--states=pending", f"--Format={listings.format_of(fields)}"
    for row in listings.rows_of(shell.run("squeue", *options, timeout_s=_TIMEOUT_S), fields):
        if (ticket := read_ticket(row["admin_comment"])) and ticket.own:
            yield row["JobArrayID"], ticket


def _own_limit_s(asked_s: int, given_s: int, now_s: int) -> int:
    """Somebody may have changed the limit that we gave. One that they have raised stays."""
    return now_s if now_s > given_s else min(asked_s, now_s)


def _other_tres(own: OwnRequest) -> dict[str, str]:
    fields = {"TresPerJob": own.per_job, "TresPerTask": own.per_task}
    return {name: tres for name, tres in fields.items() if "gpu" in tres}


def _row(shell: Shell, job_id: str) -> listings.Row | None:
    options = "--noheader", "--all", "--array", "--states=all", f"--Format={listings.format_of(_FIELDS)}"
    listing = shell.run("squeue", *options, f"--jobs={job_id}", timeout_s=_TIMEOUT_S)
    return listings.row_of(listing.removesuffix(f"{listings.SEPARATOR}\n"), _FIELDS)


def edit_pending(shell: Shell, job_id: str, edits: Mapping[str, str]) -> None:
    """Fails as a whole if the job has started.

    For a running job Slurm takes a ReqNodeList for a resize, which fails the dependants of its array, even if it then
    refuses the rest. But it looks first at the excluded nodes, and refuses any change in their text.
    """
    excluded = excluded_nodes(shell.run("scontrol", "show", "job", job_id, timeout_s=_TIMEOUT_S))
    respelt = f"{excluded}," if excluded and not excluded.endswith(",") else excluded.rstrip(",")
    settings = (f"{name}={value}" for name, value in {**edits, "ExcNodeList": respelt}.items())
    shell.run("scontrol", "update", f"JobId={job_id}", *settings, timeout_s=_TIMEOUT_S)
