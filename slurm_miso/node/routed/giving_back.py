"""Gives routed jobs their own requests back, whether or not the daemon is alive."""

from collections.abc import Collection
from pathlib import Path

from slurm_miso.node.routed import notes
from slurm_miso.slurm import own_request
from slurm_miso.slurm.shell import Shell


def after_run(node_dir: Path, slurm_id: str) -> None:
    """For the epilog. Whoever has requeued the job, Slurm starts it again only when the epilog has ended."""
    noted = notes.read(node_dir, slurm_id)
    notes.remove(node_dir, slurm_id)
    if noted:
        own_request.give_back(Shell(), *noted)


def after_lease(node: str, gpus: Collection[int]) -> None:
    """The slices for which these jobs wait can no longer be cut."""
    shell = Shell()
    for job_id, ticket in own_request.waiting_for_slices(shell):
        place = ticket.assignment.place if ticket.assignment else None
        if place and place.node == node and place.gpu in gpus:
            own_request.give_back(shell, job_id, ticket)
