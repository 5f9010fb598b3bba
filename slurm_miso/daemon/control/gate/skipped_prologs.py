"""Times restarts so that slurmd seldom skips the site's Prolog, where a start without it has to be withdrawn.

Up to Slurm 23.02, slurmd runs no prolog for a job that it still remembers. It forgets a requeued job as that starts
again, unless it has cleared its list within the last two seconds, which any launch or end on the node makes it do.
The hooks see to it that no script starts without its Prolog: see docs/architecture.md.

With a Prolog and PrologFlags=Alloc, the daemon restarts a node's resized jobs one at a time, each 3 s after the last
start or requeue of a MIG job there. After three skips, or after a requeue that was not ours, a job returns to the
same node only once `slurmd` has forgotten it. That takes `cred_expire`, which is 120 s unless `AuthInfo` sets it.
"""

from collections.abc import Set

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.messages import Verb

_QUIET_S = 3
_QUICK_TRIES = 3
_EXPIRY_SLACK_S = 5


def is_too_soon(tick: Tick, job: SlurmJob, node: str, starting_on: Set[str]) -> bool:
    """A resize gets a few quick tries. Any other restart waits until slurmd has forgotten the job, as Slurm's do."""
    cluster = tick.input.cluster
    if not cluster.withdraws_starts_without_prolog or _last_node(job) != node:
        return False
    if tick.now_s > job.submitted_s + cluster.requeue_delay_s + _EXPIRY_SLACK_S:
        return False
    instruction = tick.record(job).instruction
    may_try = instruction and instruction.verb is Verb.GO and job.run - instruction.run <= _QUICK_TRIES
    return not (may_try and node not in starting_on and _is_quiet(tick, node))


def _is_quiet(tick: Tick, node: str) -> bool:
    """Whether none of our jobs is starting or ending on the node, or has just done so."""
    return all(_is_settled(tick, job) for job in tick.jobs.values() if _last_node(job) == node)


def _is_settled(tick: Tick, job: SlurmJob) -> bool:
    if job.waiting:
        return tick.now_s >= job.submitted_s + _QUIET_S
    return job.state in (State.RUNNING, State.PAUSED) and job.used_s >= _QUIET_S


def _last_node(job: SlurmJob) -> str | None:
    return job.ticket.assignment.place.node if job.ticket.assignment else None
