"""What a step of a tick can decide. A step changes nothing: it yields these values, and actions."""

from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from slurm_miso.model.actions import Action
from slurm_miso.model.cluster import SlurmJob
from slurm_miso.model.ledger import Move, Setback


class Event(Struct, frozen=True):
    """A line for the job's event log."""

    job: SlurmJob
    text: str


class Reasons(Struct, frozen=True):
    """Why jobs wait, or have their sizes. A job's reason replaces the one that an earlier step gave."""

    by_job: Mapping[str, str]


class Remark(Struct, frozen=True):
    """An addition to a job's reason."""

    job_id: str
    text: str


class JobAmendment(Struct, frozen=True):
    job: SlurmJob
    fields: Mapping[str, Any]  # of its `JobRecord`


class LeaseAmendment(Struct, frozen=True):
    lease_id: str
    fields: Mapping[str, Any]  # of its `LeaseEntry`


class LedgerAmendment(Struct, frozen=True):
    fields: Mapping[str, Any]  # of the `Ledger`


class MoveProgress(Struct, frozen=True):
    move_id: int
    move: Move | None  # None once it has ended


class NewSetback(Struct, frozen=True):
    key: str
    setback: Setback


Result = Action | Event | Reasons | Remark | JobAmendment | LeaseAmendment | LedgerAmendment | MoveProgress | NewSetback
Results = Iterator[Result]


def amend(job: SlurmJob, **fields: Any) -> JobAmendment:
    return JobAmendment(job, fields)


def amend_lease(lease_id: str, **fields: Any) -> LeaseAmendment:
    return LeaseAmendment(lease_id, fields)


def amend_ledger(**fields: Any) -> LedgerAmendment:
    return LedgerAmendment(fields)
