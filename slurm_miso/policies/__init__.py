"""Scheduling policies: pure functions that decide which job gets which slice, in the daemon and in the simulator.

A policy in another package needs only the names exported here. See docs/writing-a-policy.md.
"""

from slurm_miso.model.geometry import GpuModel, Place, Profile
from slurm_miso.model.plan import Change, Memory, Plan, Policy, Rules
from slurm_miso.model.snapshot import Floor, Gpu, Job, Node, Snapshot
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.builtin import BUILT_IN
from slurm_miso.policies.definition import PolicyDefinition
from slurm_miso.policies.registry import behind_admission, make_policy, require_known, require_live
from slurm_miso.policies.speed.estimator import Speeds
from slurm_miso.policies.validation import PlanRefused, validate

NAMES = tuple(BUILT_IN)

__all__ = [
    "NAMES",
    "Change",
    "Floor",
    "Gpu",
    "GpuModel",
    "Job",
    "Memory",
    "Node",
    "Place",
    "Plan",
    "PlanBuilder",
    "PlanRefused",
    "Policy",
    "PolicyDefinition",
    "Profile",
    "Rules",
    "Snapshot",
    "Speeds",
    "behind_admission",
    "make_policy",
    "require_known",
    "require_live",
    "validate",
]
