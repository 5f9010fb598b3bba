"""The default policy. It favours short jobs, gives large slices to the jobs that gain most from them, and moves a job
only if the gain repays the restart.

Each plan goes through these modules in turn. docs/planner.md explains them.

    feasibility   which sizes a job may have, and whether it may be moved
    value         how much work a job would get done on each size, after the cost of a restart
    priority      how much each job counts, and which jobs must start first
    scoring       the product of the three: one score for each job and size
    room          what each GPU can gain, by itself or from one more job
    search        the layout with the highest total score, which decides each job's size
"""

from slurm_miso.model.plan import Change, Memory, Plan, Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.adaptive.job_table import JobTable, RowCache
from slurm_miso.policies.adaptive.reasons import WaitReasons, why_changed
from slurm_miso.policies.adaptive.reservation import reserve
from slurm_miso.policies.adaptive.scoring import Scores
from slurm_miso.policies.adaptive.search import Search
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.policies.speed.estimator import Speeds


class Adaptive:
    def __init__(self, rules: Rules, speeds: Speeds) -> None:
        self.rules, self._rows = rules, RowCache(speeds)

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        if not snapshot.jobs or not snapshot.gpus:
            return Plan()
        if _all_have_their_best(snapshot):
            return Plan()
        scores, builder = Scores(JobTable(snapshot, self.rules, self._rows)), PlanBuilder(snapshot)
        has_converged = Search(builder, scores, {}).improve()
        reserved_slots, reserved_gpus = reserve(builder, scores)
        if reserved_slots:
            builder = PlanBuilder(snapshot)
            has_converged = Search(builder, scores, reserved_slots).improve()
        changes = (Change(job.id, place, why_changed(builder, scores, job, place)) for job, place, _ in builder.moved())
        wake_at_s = scores.priority.next_overdue_s if has_converged else snapshot.now_s + 1
        return Plan(tuple(changes), WaitReasons(builder, scores, reserved_gpus), wake_at_s)


def _all_have_their_best(snapshot: Snapshot) -> bool:
    """On a quiet cluster no job waits, and each that could be moved has a whole GPU of the only model."""
    model = snapshot.gpus[0].model
    whole = model.whole.name
    return all(
        job.place and (not job.movable or (job.place.profile == whole and job.floor.admits(model, model.whole)))
        for job in snapshot.jobs
    ) and all(gpu.model == model for gpu in snapshot.gpus)
