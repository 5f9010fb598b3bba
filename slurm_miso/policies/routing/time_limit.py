"""A job's time limit is raised on a slice. Where the site's maximum prevents that, the job must not need it."""

from slurm_miso.policies.queue import least_share_within
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.proved import WATCHED_JOBS, Proof
from slurm_miso.policies.routing.refusal import Refusal, Rule

_LENGTH_MARGIN = 2.0

NO_TIME = Refusal(
    Rule.KEPT,
    "its time limit cannot be raised enough for a slice, and its kind is not known to end well within it",
    "Give it a --time that is well below the partition's maximum.",
)


def least_share_in_time(proof: Proof, job: Candidate) -> float:
    """The smallest share of a GPU on which the job has the time that it needs, even at the worst speed."""
    if job.max_time_s is None:
        return 0.0
    needed_s = job.max_time_s if job.limit_s is None else job.limit_s
    runs = (*proof.whole, *proof.sliced)
    if sum(run.has_ended for run in runs) >= WATCHED_JOBS:
        # If the longest job was stopped or is still running, nobody knows how long the kind can take.
        longest = max(runs, key=lambda run: run.elapsed_s)
        if longest.has_ended:
            needed_s = min(needed_s, longest.elapsed_s * _LENGTH_MARGIN)
    return least_share_within(needed_s, job.max_time_s)
