"""The settings that an operator makes with `pause`, `drain`, `pin`, `resize` and `reload`."""

from collections.abc import Mapping

from msgspec import Struct, field

from slurm_miso.model.cluster import SlurmJob


class Drain(Struct, frozen=True):
    reason: str = ""
    moves_jobs: bool = False


class Hold(Struct, frozen=True):
    since: int  # the job's `Ticket.since`, because Slurm reuses job ids
    compute: int | None = None  # the size set by `resize`; None pins the job to its current slice


class Controls(Struct, frozen=True):
    paused: bool = False
    drained: Mapping[str, Drain] = field(default_factory=dict)  # by `gpu_key`
    holds: Mapping[str, Hold] = field(default_factory=dict)  # by job id
    reloads: int = 0  # the daemon reads its configuration again when this changes

    def hold_on(self, job: SlurmJob) -> Hold | None:
        hold = self.holds.get(job.id)
        return hold if hold and hold.since == job.ticket.since else None
