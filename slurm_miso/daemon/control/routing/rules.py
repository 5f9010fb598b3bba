"""Applies the rules that concern one job and its kind. `slurm-miso explain` calls this too."""

from collections.abc import Mapping, Sequence

from slurm_miso.daemon.control.planning import budget
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.history import Evidence
from slurm_miso.model.one_gpu_job import OneGpuJob
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.policies.routing.candidate import Candidate
from slurm_miso.policies.routing.kept import kept
from slurm_miso.policies.routing.refusal import Refusal, Rule
from slurm_miso.policies.routing.repeatable import repeatable
from slurm_miso.policies.routing.router import Grant, Router

NO_NODE = Refusal(Rule.USEFUL, "no node that suits it may lend a GPU and is being watched")


def candidate_of(asked: OneGpuJob, max_time_s: Mapping[str, int]) -> Candidate:
    job = asked.job
    return Candidate(asked.kind.numbers, job.array or "", job.limit_s, budget.max_time_s(job, max_time_s))


def refusal_of_request(asked: OneGpuJob, evidence: Evidence) -> Refusal | None:
    """Kept and Repeatable. If no job of the kind has been seen, Proved has the better answer."""
    job, script = asked.job, evidence.script
    if script is None and not evidence.watched:
        script = ScriptVerdict()
    return kept(script, asked.options, asked.terms) or repeatable(
        script, is_batch=job.batch, may_requeue=job.requeue, restarts=job.run
    )


def grant_on_any(
    router: Router, evidence: Evidence, candidate: Candidate, models: Sequence[GpuModel], held: Mapping[str, str]
) -> tuple[Grant, GpuModel] | Refusal:
    """Evidence counts only for the card on which it was seen, so the card with the most is asked first."""
    refusals = []
    for model in sorted(models, key=lambda it: (-sum(run.gpu == it.name for run in evidence.watched), it.name)):
        answer = router.decide(evidence, candidate, model, held)
        if isinstance(answer, Grant):
            return answer, model
        refusals.append(answer)
    return refusals[0] if refusals else NO_NODE
