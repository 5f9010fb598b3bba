"""What Slurm has drained or reserved on each node, in words for `status`."""

import time
from collections import defaultdict
from collections.abc import Iterable

from slurm_miso.model.reservation import Reservation
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell

_FIELDS = ("NodeList", "StateComplete", "Reason")
_NOTABLE = ("drain", "down", "fail", "not_responding", "invalid_reg", "reboot_requested", "reboot_issued")


def read_node_notes(shell: Shell, reservations: Iterable[Reservation]) -> dict[str, tuple[str, ...]]:
    notes: defaultdict[str, list[str]] = defaultdict(list)
    listing = shell.run("sinfo", "--noheader", "--all", "--Node", "-O", listings.format_of(_FIELDS))
    for row in listings.rows_of(listing, _FIELDS):
        if states := [it for it in row["StateComplete"].lower().split("+") if it in _NOTABLE]:
            reason = "" if row["Reason"] in ("", "none") else f" ({row['Reason']})"
            notes[row["NodeList"]].append(f"Slurm has the node in the state {'+'.join(states).upper()}{reason}")
    for it in sorted(reservations, key=lambda it: it.start_s):
        if it.end_s > time.time():
            for node in it.nodes:
                what = f"{it.cores[node]} cores" if node in it.cores else "the node"
                start = "" if it.active else f" from {_clock(it.start_s)}"
                notes[node].append(f"the reservation {it.name} has {what}{start} until {_clock(it.end_s)}")
    return {node: tuple(dict.fromkeys(texts)) for node, texts in notes.items()}


def _clock(at_s: int) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at_s))
