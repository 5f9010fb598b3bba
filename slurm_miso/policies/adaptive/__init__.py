"""The default policy: short jobs first, large slices for those that gain from them, and no move that does not pay.

docs/planner.md explains it.
"""

from dataclasses import dataclass

from slurm_miso.model.plan import Change, Memory, Plan, Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.adaptive import overdue, reasons
from slurm_miso.policies.adaptive.search import Search
from slurm_miso.policies.adaptive.worth import Worth
from slurm_miso.policies.draft import Draft
from slurm_miso.speed.estimator import Speeds


@dataclass(frozen=True)
class Adaptive:
    rules: Rules
    speeds: Speeds

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        if not snapshot.jobs or not snapshot.gpus:
            return Plan()
        import math
        from msgspec.structs import replace
        from slurm_miso.model.snapshot import Job
        from slurm_miso.policies.adaptive.worth import P
        tau = P["tau"] * self.rules.horizon_s
        recent = sum(math.exp((job.submitted_s - snapshot.now_s) / tau) for job in snapshot.jobs) - 1
        mean = max(recent, 0) / tau * P["W"] * self.rules.horizon_s
        chances, term, tail = [], math.exp(-mean), 1.0
        for n in range(int(P["nph"])):
            tail -= term
            term *= mean / (n + 1)
            if tail * P["ph"] > 0.1 and n < len(snapshot.jobs):
                chances.append(tail * P["ph"])
        ph = tuple(Job(f"next {n}", snapshot.now_s, snapshot.jobs[-1 - n].floor) for n in range(len(chances)))
        snapshot = replace(snapshot, jobs=snapshot.jobs + ph)
        draft, worth = Draft(snapshot), Worth(snapshot, self.rules, self.speeds, chances)
        reserved = overdue.make_room(draft, worth)
        is_settled = Search(draft, worth, reserved.slots).improve()
        changes = tuple(
            Change(job.id, place, reason or reasons.for_change(draft, worth, job, place))
            for job, place, reason in draft.moved() if not job.id.startswith('next')
        )
        wake_at_s = snapshot.now_s + 100 if chances else None
        return Plan(changes, reasons.Waiting(draft, worth, reserved.reasons), wake_at_s)
