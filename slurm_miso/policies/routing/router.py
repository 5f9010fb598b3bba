"""Puts the rules about a job's kind together. Repeatable, Kept and Useful need other facts, and are called apart."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from slurm_miso.model.geometry import GpuModel, Profile
from slurm_miso.model.history import Evidence
from slurm_miso.model.snapshot import Floor
from slurm_miso.policies.routing import time_limit
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.fast_enough import Sizes, fast_enough
from slurm_miso.policies.routing.of_that_kind import of_that_kind
from slurm_miso.policies.routing.proved import proved
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.speed.estimator import Prior

_CACHED = 4096
_ON_TRIAL = Refusal(Rule.FAST_ENOUGH, "another job of its kind is trying a slice, and one tries at a time")


class Grant(Struct, frozen=True):
    """The job may have a slice."""

    floor: Floor  # it admits no whole GPU, which the job gets from Slurm
    size: Profile  # the smallest that the floor admits
    is_trial: bool
    why: str


class Router:
    """It keeps no state but its caches."""

    def __init__(self, max_slowdown: float, prior: Prior) -> None:
        self._max_slowdown, self._prior = max_slowdown, prior
        self._sizes = lru_cache(maxsize=_CACHED)(self._sizes_of)
        self._fast_enough = lru_cache(maxsize=_CACHED)(fast_enough)

    def decide(self, evidence: Evidence, job: Candidate, model: GpuModel, held: Mapping[str, str]) -> Grant | Refusal:
        """`held` has, by job id, the profile of each other job of the kind that has a slice or was granted a trial."""
        sizes = self._sizes(evidence, job, model)
        if isinstance(sizes, Refusal):
            return sizes
        if sizes.trial and not _is_trial_under_way(evidence, sizes, model, held):
            floor = Floor(sizes.trial.memory_mib, sizes.trial.compute, most_compute=sizes.trial.compute)
            return Grant(floor, sizes.trial, True, f"jobs of its kind fit {sizes.trial.name}, and it tries their speed")
        if not sizes.proved:
            return _ON_TRIAL
        floor = Floor(sizes.proved.memory_mib, sizes.proved.compute, most_compute=model.whole.compute - 1)
        return Grant(floor, sizes.proved, False, f"jobs of its kind fit {sizes.proved.name}, and are fast enough on it")

    def _sizes_of(self, evidence: Evidence, job: Candidate, model: GpuModel) -> Sizes | Refusal:
        if evidence.outgrown_by:
            why = f"job {evidence.outgrown_by}, which is of its kind, failed on a slice"
            return Refusal(Rule.REPEATABLE, why, "If the slice was not the cause, run `slurm-miso history --forget`.")
        proof = proved(evidence, job, model)
        if isinstance(proof, Refusal):
            return proof
        if refusal := of_that_kind(proof, job):
            return refusal
        sizes = self._fast_enough(proof, model, self._max_slowdown, self._prior)
        if isinstance(sizes, Refusal):
            return sizes
        return _in_time(sizes, model, time_limit.least_share_in_time(proof, job))


def _in_time(sizes: Sizes, model: GpuModel, least_share: float) -> Sizes | Refusal:
    allowed = [it for it in model.profiles[:-1] if model.share(it) >= least_share]
    trial = sizes.trial if sizes.trial in allowed else None
    proved_size = next((it for it in allowed if sizes.proved and it.compute >= sizes.proved.compute), None)
    return Sizes(proved_size, trial) if proved_size or trial else time_limit.NO_TIME


def _is_trial_under_way(evidence: Evidence, sizes: Sizes, model: GpuModel, held: Mapping[str, str]) -> bool:
    """A trial lasts until its job has been watched on its slice."""
    least_proved = (sizes.proved or model.whole).compute
    unproved = {it.name for it in model.profiles if it.compute < least_proved}
    on_trial = {job_id for job_id, profile in held.items() if profile in unproved}
    return bool(on_trial and on_trial - {run.job_id for run in evidence.watched})
