"""Asks the policy for its plan, and checks the plan."""

from collections.abc import Iterator

from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.daemon_status import Problem
from slurm_miso.model.plan import Plan, Policy
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.validation import PlanRefused, call_policy, validate


def checked_plan(tick: Tick, policy: Policy, snapshot: Snapshot) -> tuple[Plan, str]:
    """The plan, and why it was refused if it was.

    A refused plan is replaced by one that changes nothing. The rest of the tick goes on, so moves still finish.
    """
    name = tick.config.policy
    # A policy cannot be expected to understand the memory of the one before it.
    memory = tick.ledger.memory if tick.ledger.policy in ("", name) else {}
    try:
        plan = call_policy(policy, snapshot, memory)
        validate(snapshot, plan, uses_mps=definition_of(name).uses_mps)
    except PlanRefused as error:
        reason = f"the plan of the policy {name} was refused; `slurm-miso status` shows why"
        waiting = dict.fromkeys((job.id for job in snapshot.jobs if not job.place), reason)
        return Plan(waiting=waiting, memory=memory), f"the plan of the policy {name} was refused: {error}"
    return plan, ""


def problems(refusal: str) -> Iterator[Problem]:
    if refusal:
        yield Problem(refusal, "This is a bug in the policy. Report it, choose another, and run `slurm-miso reload`.")
