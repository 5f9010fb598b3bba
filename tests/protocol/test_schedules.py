"""A quick batch of schedules, and proof that they can fail."""

import inspect
import textwrap

import pytest

from slurm_miso.daemon.control.gate import admission, closing
from slurm_miso.daemon.control.leases import held_leases, waiting_leases
from slurm_miso.daemon.control.leases.pool_facts import PoolFacts
from slurm_miso.daemon.control.moves import protocol as moves
from slurm_miso.daemon.control.moves import stopped_jobs
from slurm_miso.daemon.control.planning import budget, gpu_memory, requirements
from slurm_miso.daemon.control.planning.capacity import Capacity
from slurm_miso.daemon.control.tick import Tick
from slurm_miso.model.ticket_copy import Proposal
from slurm_miso.wrapper import protocol
from tests.protocol.schedule import FAULTS
from tests.protocol.site import Broken
from tests.protocol.soak import is_pooled, run

# The function that holds each rule, the rule's text, what stands in its place, and the promise that then breaks.
RULES = {
    "go waits for every save": (moves._next_step, "elif not all(", "elif 0 and not all(", "P1"),
    "only a parked job is requeued": (stopped_jobs.answer, "is Phase.PARKED", "in (Phase.PARKED, Phase.SAVED)", "P1"),
    "only a gated job is requeued": (stopped_jobs.answer, "and job.gated", "", "P3"),
    "a report is of one run": (Tick.report, "and report.run == job.run", "", "P1"),
    "a later second": (admission.may_start, "job.run == 0", "True", "P1"),
    "a place must be free": (Capacity.has_room_for, "or slots & taken", "", "P4"),
    "the request is a floor": (gpu_memory._requested, "else job.ticket.request", "else '1'", "P4"),
    "--no-requeue pins": (requirements.why_slurm_would_not_requeue, "if job.requeue", "if True", "P2"),
    "a small slice stretches the limit": (budget.relative_speed, "not stretches(job)", "True", "P6"),
    "a requeue does not refill it": (budget.left_s, "edited_s - charged_s", "edited_s + 60", "P6"),
    "a copy waits for its edit": (Proposal.has_landed, "not job.waiting or", "True or", "P6"),
    "a parked wrapper never restarts": (
        protocol.on_tick,
        "if state.phase is Phase.PARKED:",
        "if state.phase is Phase.PARKED:\n        return _carry_on(replace(state, phase=Phase.SAVED))\n    if 0:",
        "P1",
    ),
    "a wrapper does not wait for ever": (protocol.on_tick, "state.deadline_s is None", "True", "P5"),
    "only a wrapper that waits parks": (
        protocol.on_instruction,
        "state.phase in WAITING and instruction.verb is Verb.GO",
        "instruction.verb is Verb.GO",
        "P1",
    ),
    "running jobs are gated again": (
        closing.keep_closed,
        "if job.gated or",
        "if job.state is State.RUNNING or job.gated or",
        "P3",
    ),
}
POOL_RULES = {
    "a returned GPU takes no job": (PoolFacts.is_borrowed, "and not self.is_returned(lease)", "", "P10"),
    "a GPU with a job is kept": (held_leases.follow, "elif gpu_id in occupied:", "elif False:", "P10"),
    "an empty GPU goes back": (held_leases._give_back, "if returned_s is None or", "if False and", "P10"),
    "a lease stands where its job does": (
        waiting_leases._wanted,
        "job.priority + 1 if wins_ties else job.priority",
        "99",
        "P11",
    ),
}
RULES |= POOL_RULES
# With the usual chances, hardly a schedule loses the requeue of a parked job for a whole minute.
LIKELIER = {
    "a parked wrapper never restarts": {"call is dropped": 0.5, "daemon crashes": 0.1, "daemon is down for long": 1}
}


@pytest.mark.parametrize("first", [0, *(pytest.param(it, marks=pytest.mark.faults) for it in (100, 200, 300))])
def test_every_promise_holds_under_faults(first):
    resizes, failures = run(range(first, first + 100))
    assert failures == [] and resizes > 100


def test_a_job_that_starts_just_before_its_next_admission_gets_no_slice_on_a_gpu_that_it_cannot_open():
    assert run([3396])[1] == []


def test_a_seed_replays_exactly():
    logs = [], []
    for log in logs:
        run(range(10), log)
    assert logs[0] == logs[1] and len(logs[0]) > 100


@pytest.mark.faults
@pytest.mark.parametrize("rule", RULES)
def test_without_a_rule_its_promise_is_seen_to_break(rule, monkeypatch):
    function, text, instead, promise = RULES[rule]
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(text) == 1
    exec(source.replace(text, instead), function.__globals__, scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
    for fault, chance in LIKELIER.get(rule, {}).items():
        monkeypatch.setitem(FAULTS, fault, chance)
    errors = (error for seed in range(1000) if is_pooled(seed) == (rule in POOL_RULES) for _, error in run([seed])[1])
    assert any(isinstance(error, Broken) and str(error).startswith(promise) for error in errors)
