"""Makes any policy keep Slurm's order, by limiting what it sees. docs/slurm-rules.md has the rules.

ranking    which job outranks which
forecast   where and when each waiting job could start
turns      which waiting jobs the policy may start, and on which nodes
breaches   what its plan still got wrong, in which case it is asked again with less freedom
"""

from collections import ChainMap
from collections.abc import Callable, Collection
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.plan import Memory, Plan, Policy, Rules
from slurm_miso.model.snapshot import Snapshot
from slurm_miso.policies.definition import every_size
from slurm_miso.policies.order.breaches import carried_out, first_passed_over, wrongly_evicted
from slurm_miso.policies.order.ranking import Ranking
from slurm_miso.policies.order.turns import MAX_BLOCKED, Turns
from slurm_miso.policies.queue import OfferedSizes
from slurm_miso.policies.validation import PlanRefused, call_policy, check_places

_MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class InOrder:
    rules: Rules
    policy: Policy
    sizes: Callable[[GpuModel, Rules], Collection[int]] = every_size

    def plan(self, snapshot: Snapshot, memory: Memory) -> Plan:
        ranking = Ranking(snapshot, self.rules)
        is_free = ranking.leaves_policy_free()
        if is_free and all(job.finish_by_s is None for job in snapshot.jobs):
            return self.policy.plan(snapshot, memory)
        return self._plan_without_breach(snapshot, memory, ranking, is_free)

    def _plan_without_breach(self, snapshot: Snapshot, memory: Memory, ranking: Ranking, is_free: bool) -> Plan:
        offered = OfferedSizes((gpu.model for gpu in snapshot.gpus), lambda model: self.sizes(model, self.rules))
        insisting: set[str] = set()
        staying: set[str] = set()
        for attempt in range(1, _MAX_ATTEMPTS + 1):
            turns = None if is_free else Turns(snapshot, ranking, offered, insisting)
            shown = _narrowed(snapshot, turns, staying)
            made = call_policy(self.policy, shown, memory, wants_reasons=False)
            try:
                check_places(shown, made, uses_mps=True, checks_mps_memory=False)
            except PlanRefused:
                return made  # the caller's own check will say what is wrong with it
            evicted, passed = _breaches(shown, made, ranking, turns)
            if not evicted and passed <= insisting:
                break
            staying |= evicted
            insisting |= passed
            if attempt == _MAX_ATTEMPTS - 1:  # the last attempt leaves no room for a breach
                staying.update(job.id for job in snapshot.jobs if job.place)
                if turns and insisting:
                    insisting.update(job.id for job in turns.queue[:MAX_BLOCKED])
        if not (turns and turns.held_back):
            return made
        wake_at_s = snapshot.now_s + 1 if made.changes else made.wake_at_s  # it may then be the next job's turn
        return replace(made, waiting=ChainMap(turns.held_back, made.waiting), wake_at_s=wake_at_s)  # type: ignore[arg-type]


def _breaches(shown: Snapshot, made: Plan, ranking: Ranking, turns: Turns | None) -> tuple[set[str], set[str]]:
    """The jobs that the plan wrongly evicts; and the first job that it passes over, if there is one."""
    if not (made.changes or (turns and turns.due)):
        return set(), set()
    outcome = carried_out(shown, made)
    passed = first_passed_over(outcome, ranking, turns) if turns else None
    return set(wrongly_evicted(outcome, ranking)), {passed.id} if passed else set()


def _narrowed(snapshot: Snapshot, turns: Turns | None, staying: Collection[str]) -> Snapshot:
    jobs = snapshot.jobs
    if turns:
        queue = {job.id: job for job in turns.queue}
        jobs = tuple(queue.get(job.id, job) for job in jobs if job.id not in turns.held_back)
    if staying:
        jobs = tuple(replace(job, movable=False) if job.id in staying else job for job in jobs)
    return replace(snapshot, jobs=jobs)
