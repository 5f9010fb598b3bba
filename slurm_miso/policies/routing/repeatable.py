"""Repeatable: if the job fails on a slice, it can be run again on a whole GPU, and end as it would have."""

from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.policies.routing.refusal import Refusal, Rule

_SCRIPT_REMEDY = (
    "Let the script only set up its shell and start one program, with `set -e`, and name its output by the job's id "
    "and not by the time. Or ask for a slice with --gres=mig."
)


def repeatable(
    script: ScriptVerdict | None, *, is_batch: bool | None, may_requeue: bool | None, restarts: int = 0
) -> Refusal | None:
    """None as an argument means that the fact is not known."""
    if not is_batch:
        return Refusal(Rule.REPEATABLE, "it is not a batch job", "Use sbatch, or ask for a slice with --gres=mig.")
    if not may_requeue:
        return Refusal(Rule.REPEATABLE, "it may not be requeued", "Submit it with --requeue.")
    if restarts:
        return Refusal(Rule.REPEATABLE, "it has been requeued, and may go on from an earlier run")
    if script is None:
        return Refusal(Rule.REPEATABLE, "no node has tested the script of a job of its kind")
    return Refusal(Rule.REPEATABLE, script.why_not_repeatable, _SCRIPT_REMEDY) if script.why_not_repeatable else None
