"""A lease: an ordinary Slurm job that holds one whole GPU, so that slurm-miso may cut it into slices."""

from enum import StrEnum

from msgspec import Struct

LEASE_NAME = "slurm-miso-lease"
# The first word makes the SPANK plugin run our prolog. A job is a lease only if it also belongs to `lease_user`.
LEASE_COMMENT = "[slurm-miso] lease"
LEASE_RAM_MIB = 64
RETURN_SIGNAL = "USR1"  # sent to the lease's batch script, to give the GPU back
RENEW_SIGNAL = "URG"  # tells that script that the daemon is alive; a script without a trap for it ignores it


class LeaseState(StrEnum):
    READY = "ready"  # MIG mode is on, and slices may be cut
    UNUSABLE = "unusable"  # MIG mode could not be turned on, and the GPU is as it was
    RETURNING = "returning"  # no new slice is cut; the GPU is held until its slices have gone and its mode is back
    STUCK = "stuck"  # as RETURNING, but the node has tried to restore the GPU and failed; it keeps trying


class LeaseReport(Struct, frozen=True):
    """What a node says of the lease on one of its GPUs."""

    job_id: str
    state: LeaseState
    note: str = ""  # the cause, for UNUSABLE and STUCK
