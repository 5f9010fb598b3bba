"""The default policy: short jobs first, large slices for those that gain from them, and no move that does not pay.

docs/planner.md explains it.
"""

from slurm_miso.model.plan import Change, Memory, Plan, Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.adaptive.facts import Facts
from slurm_miso.policies.adaptive.reasons import Waiting, why_changed
from slurm_miso.policies.adaptive.reservation import reserve
from slurm_miso.policies.adaptive.search import Search
from slurm_miso.policies.adaptive.worth import Worth
from slurm_miso.policies.builder import PlanBuilder
from slurm_miso.speed.estimator import Speeds


class Adaptive:
    def __init__(self, rules: Rules, speeds: Speeds) -> None:
        self.rules, self._facts = rules, Facts(speeds)

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        if not snapshot.jobs or not snapshot.gpus:
            return Plan()
        worth, builder = Worth(snapshot, self.rules, self._facts), PlanBuilder(snapshot)
        is_settled = Search(builder, worth, {}).improve()
        reserved, promised = reserve(builder, worth)
        if reserved:
            builder = PlanBuilder(snapshot)
            is_settled = Search(builder, worth, reserved).improve()
        changes = tuple(
            Change(job.id, place, why_changed(builder, worth, job, place)) for job, place, _ in builder.moved()
        )
        wake_at_s = worth.next_change_s if is_settled else snapshot.now_s + 1
        return Plan(changes, Waiting(builder, worth, promised), wake_at_s)
