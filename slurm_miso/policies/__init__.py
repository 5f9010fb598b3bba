"""Scheduling policies: pure functions that decide which job gets which slice, in the daemon and in the simulator.

A policy in another package needs only the names exported here. See docs/simulator.md.

`plan` is shown only the front of a long queue, and may be called up to four times in a tick. Its `memory` is plain
JSON that survives a restart of the daemon, and is empty after a change of policy. `speeds(job, model)` estimates the
job's speed on each profile, relative to a whole GPU, and is 0 on a size that its floor rules out.

In a pool, `borrowing` calls the policy. It replaces the plan's `lease_requests` and `lease_changes`, and keeps its
notes under the key `borrowing` of `memory`. The policy then also sees these:

A GPU with a negative `index`: It is free and could be borrowed. A job planned there waits for the lease, and the
policy is asked again once that runs.

`snapshot.gpu_count`: It also counts free GPUs that `gpus` leaves out, because those listed are more than the jobs
could use.

`job.barred_gpus`: The job may not be put on these GPUs, because of their leases. `PlanBuilder` respects this, and a
change that does not is dropped.

A job that ran a moment ago, with no `place`: Its GPU is going back to Slurm.

`job.keeps_a_slice`: Jobs are being packed closer. If the plan leaves this job waiting, it is discarded and the policy
is asked again without the packing.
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
