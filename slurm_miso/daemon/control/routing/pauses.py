"""Leaves `gpu:1` jobs to Slurm for a while where routing has just failed, so that none waits beside an idle lease."""

from slurm_miso.daemon.control.leases import setbacks
from slurm_miso.daemon.control.results import Results
from slurm_miso.daemon.control.tick import Tick

_FIX = "Make slurm_job_modify accept the edits of the daemon's user. slurmctld's log may name the rule."


def is_paused(tick: Tick, node: str = "") -> bool:
    """Without a node: everywhere."""
    return tick.pool.setback(_key(node)) is not None


def after_late_start(tick: Tick, node: str) -> Results:
    if not is_paused(tick, node):
        yield from setbacks.record(tick, _key(node), f"Slurm did not start a routed job on {node}")


def after_refusals(tick: Tick) -> Results:
    """A job that Slurm would not let us edit is still Slurm's, so it is not among the tick's jobs."""
    refusals = [message for job_id, message in tick.input.edit_results.items() if message and job_id not in tick.jobs]
    if refusals and tick.config.routes and not is_paused(tick):
        text = f"routing is paused, since Slurm refused to give a job its slice ({refusals[0]})"
        yield from setbacks.record(tick, _key(""), text, _FIX)


def _key(node: str) -> str:
    return f"routing {node}".strip()
