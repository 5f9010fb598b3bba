"""The parts of the spool's private files that the daemon copies out for users."""

from collections.abc import Mapping

from msgspec import Struct, field

from slurm_miso.model.controls import Controls
from slurm_miso.model.daemon_status import DaemonStatus
from slurm_miso.model.ticket import Ticket

HIDDEN_NODE = "Slurm's PrivateData hides the state of this node"  # in place of a GPU's problem


class JobView(Struct, frozen=True, omit_defaults=True):
    reason: str = ""
    start_estimate_s: float | None = None
    ticket: Ticket | None = None  # once it has left the job's AdminComment
    lease_id: str = ""  # of the lease that waits in the job's place


class PublicView(Struct, frozen=True):
    """What every user may know. `status` says nothing of single jobs: `jobs` does, where Slurm shows them to all."""

    status: DaemonStatus
    controls: Controls
    jobs: Mapping[str, JobView] = field(default_factory=dict)
