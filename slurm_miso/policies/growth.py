"""Which jobs may be given more than their floor, and which must not be given less than they have."""

from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Job

_LEAST_CAP = 10  # under a lower `max_restarts`, one restart is too large a part of all to be set aside


def keeps_to_its_floor(job: Job) -> bool:
    """Whatever `pinned_may_grow` says. Under a limit on gres/mig, a larger slice could hold its owner's next job up."""
    return not job.resizable and (job.names_its_size or bool(job.quotas))


def last_restart(rules: Rules) -> int:
    """The count of restarts at which a job keeps its last one for a large slice, since it will stay there for good."""
    return rules.max_restarts - 1 if rules.max_restarts >= _LEAST_CAP else rules.max_restarts
