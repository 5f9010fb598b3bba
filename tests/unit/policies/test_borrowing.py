"""The pool's planner, on small scenes and on random clusters."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Change, Plan, Rules
from slurm_miso.model.pool import LeaseChange, LeaseRequest, LeaseTerm, Lender, Pool, WholeGpuJob
from slurm_miso.model.snapshot import Floor, Gpu, Node, Snapshot
from slurm_miso.policies import PlanRefused, make_policy, validate
from slurm_miso.policies.borrowing import PoolPlanner
from slurm_miso.policies.borrowing.requests import MAX_QUEUED
from slurm_miso.policies.queue import rank_and_age
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.validation import call_policy
from tests.unit.policies.scenes import A100, HALF, NOW_S, PRIOR, STEEP, WHOLE, waiting
from tests.unit.policies.test_adaptive import snapshots

HOUR_S, NOTICE_S = 3600.0, 100.0
EARLY_S, LATE_S = NOW_S - 900, NOW_S - 100  # before and after the whole-GPU jobs were submitted


def borrowed(node, index, left_s=HOUR_S, preemptible=False):
    return Gpu(node, index, A100, lease=LeaseTerm(NOW_S + left_s, preemptible))


def lender(node, free=0, busy_s=(), **facts):
    return Lender(node, A100, free, tuple(NOW_S + it for it in busy_s), **facts)


def whole(name="W", gpus=1, nodes=1, **facts):
    return WholeGpuJob(name, NOW_S - 500, gpus, nodes, **{"limit_s": HOUR_S, **facts})


def on(name, node, gpu, profile="7g.40gb", start=0, **facts):
    return waiting(name, place=Place(node, gpu, profile, start), started=True, **{"submitted_s": EARLY_S, **facts})


def scene(jobs=(), gpus=(), lenders=(), queue=(), max_leases=None, **facts):
    pool = Pool(tuple(lenders), tuple(queue), max_leases, NOTICE_S)
    return Snapshot(NOW_S, tuple(gpus), tuple(jobs), pool=pool, **facts)


def planned(snapshot, policy="adaptive", *, is_new=False):
    """Unless the leases are new, the planner has seen them before."""
    planner = make_policy(policy, Rules(), PRIOR)
    memory = {} if is_new else planner.plan(replace(snapshot, jobs=()), {}).memory
    made = call_policy(planner, snapshot, memory)
    validate(snapshot, made, uses_mps=definition_of(policy).uses_mps)
    return made


def gpus_after(made):
    return {it.job_id: it.place and it.place.gpu_id for it in made.changes}


def ends(made):
    return {it.gpu_id: it.until_s and it.until_s - NOW_S for it in made.lease_changes}


def asked(made):
    return [(it.job_id, it.is_spare) for it in made.lease_requests]


@pytest.mark.parametrize("policy", ["adaptive", "whole", "static", "miso"])
def test_a_job_on_an_idle_pool_asks_for_one_lease_and_starts_when_it_runs(policy):
    made = planned(scene([waiting("a")], [], [lender("n", 4)]), policy)
    assert (asked(made), made.changes) == ([("a", False)], ())
    assert "being borrowed" in made.waiting["a"]
    made = planned(scene([waiting("a")], [borrowed("n", 2)], [lender("n", 3)]), policy, is_new=True)
    assert (asked(made), gpus_after(made), ends(made)) == ([], {"a": ("n", 2)}, {})


def test_a_dedicated_gpu_is_used_before_any_is_borrowed():
    made = planned(scene([waiting("a")], [Gpu("n", 0, A100)], [lender("n", 3)]))
    assert (asked(made), gpus_after(made)) == ([], {"a": ("n", 0)})


@pytest.mark.parametrize(("at_once", "starts"), [(True, False), (False, True)])
def test_a_job_waits_for_a_free_gpu_only_where_slurm_lends_at_once(at_once, starts):
    jobs = on("a", "n", 0), waiting("b")
    made = planned(scene(jobs, [borrowed("n", 0)], [lender("n", 1, lends_at_once=at_once)]))
    assert ("b" in gpus_after(made), bool(made.changes)) == (starts, starts)


@pytest.mark.parametrize(
    ("count", "floor", "max_leases", "leases"),
    [
        (4, HALF, None, 2),
        (3, Floor(), None, 1),
        (7, Floor(), None, 3),
        (9, WHOLE, 3, 3),
        (10_000, HALF, None, MAX_QUEUED),
    ],
)
def test_a_busy_pool_is_asked_for_what_the_jobs_are_due(count, floor, max_leases, leases):
    jobs = [waiting(str(number), floor=floor) for number in range(count)]
    made = planned(scene(jobs, [], [lender("n", 0, [HOUR_S] * 4)], max_leases=max_leases))
    assert len(made.lease_requests) == leases and made.lease_requests[0].job_id == "0"
    assert "Slurm's queue" in made.waiting["0"] and len(made.waiting) == count


def test_a_lease_stands_where_the_best_job_that_it_serves_stands():
    jobs = waiting("low", floor=HALF), waiting("high", floor=HALF, priority=9)
    assert asked(planned(scene(jobs, [], [lender("n", 0, [HOUR_S])]))) == [("high", False)]


@pytest.mark.parametrize(
    ("job", "facts"),
    [
        pytest.param(waiting("a", quotas=("lab",)), {"quotas": {"lab": 0}}, id="a quota"),
        pytest.param(waiting("a", cpus=8), {"nodes": {"n": Node(2, 0)}}, id="no CPUs"),
        pytest.param(waiting("a", floor=Floor(10**6)), {}, id="too large"),
        pytest.param(waiting("a", nodes=frozenset({"other"})), {}, id="another node"),
    ],
)
def test_no_lease_is_asked_for_where_a_gpu_would_not_help(job, facts):
    assert not planned(scene([job], [], [lender("n", 1, [HOUR_S])], **facts)).lease_requests


def test_an_empty_gpu_goes_back_at_once():
    assert ends(planned(scene([on("a", "n", 0)], [borrowed("n", 0), borrowed("n", 1)], [lender("n")]))) == {
        ("n", 1): None
    }


def test_a_gpu_that_is_being_cleared_is_kept_for_a_waiting_job():
    clearing = replace(borrowed("n", 0), open=False)
    assert ends(planned(scene([waiting("a")], [clearing], [lender("n")]))) == {}
    assert ends(planned(scene([], [clearing], [lender("n")]))) == {("n", 0): None}


def test_jobs_spread_out_only_when_no_job_wants_the_gpu():
    jobs = on("a", "n", 0, "4g.20gb", rates=STEEP), on("b", "n", 0, "3g.20gb", 4, rates=STEEP)
    quiet = scene(jobs, [borrowed("n", 0)], [lender("n", 1, [60])])
    assert [is_spare for _, is_spare in asked(planned(quiet))] == [True] and not planned(quiet).changes
    assert not asked(planned(replace(quiet, pool=replace(quiet.pool, waiting=(whole(gpus=2),)))))


def test_a_pinned_job_extends_its_lease_and_a_long_lease_is_cut_back_after_it():
    job = waiting("a", resizable=False, limit_s=10 * HOUR_S)
    assert planned(scene([job], [], [lender("n", 1)])).lease_requests[0].limit_s > 10 * HOUR_S
    assert ends(planned(scene([job], [borrowed("n", 0)], [lender("n")])))["n", 0] >= 10 * HOUR_S + NOTICE_S
    assert ends(planned(scene([on("b", "n", 0)], [borrowed("n", 0, 9 * HOUR_S)], [lender("n")]))) == {("n", 0): HOUR_S}


@pytest.mark.parametrize(
    ("submitted_s", "limit_s", "stretches", "starts"),
    [
        pytest.param(LATE_S, 1200, False, True, id="it ends before the whole-GPU job can start"),
        pytest.param(LATE_S, 1400, True, False, id="but not on a small slice"),
        pytest.param(LATE_S, 2 * HOUR_S, False, False, id="it would delay that job"),
        pytest.param(LATE_S, None, False, False, id="it has no limit"),
        pytest.param(EARLY_S, 2 * HOUR_S, False, True, id="it is ahead of that job"),
    ],
)
def test_a_pinned_job_is_backfilled_beside_another(submitted_s, limit_s, stretches, starts):
    first = on("a", "n", 0, "4g.20gb", resizable=False, movable=False, ends_by_s=NOW_S + HOUR_S - NOTICE_S)
    job = waiting("b", floor=HALF, resizable=False, submitted_s=submitted_s, limit_s=limit_s, limit_stretches=stretches)
    made = planned(scene([first, job], [borrowed("n", 0)], [lender("n")], [whole()]))
    assert bool(made.changes) == starts
    assert starts or "whole-GPU job" in made.waiting["b"]


@pytest.mark.parametrize(("resizable", "preemptible", "starts"), [(0, 0, False), (0, 1, True), (1, 0, True)])
def test_only_a_job_that_can_bear_it_runs_under_a_preemptible_lease(resizable, preemptible, starts):
    job = waiting("a", resizable=bool(resizable), preemptible=bool(preemptible), limit_s=60)
    made = planned(scene([job], [borrowed("n", 0, preemptible=True)], [lender("n", preemptible=True)]))
    assert bool(made.changes) == starts and not made.lease_requests
    assert starts or "preempt" in made.waiting["a"]


@pytest.mark.parametrize(
    ("job", "queue", "busy_s", "left_s"),
    [
        pytest.param({}, [], 0, HOUR_S, id="nobody waits"),
        pytest.param({}, [whole(gpus=2)], 0, HOUR_S, id="its job is ahead"),
        pytest.param({"submitted_s": LATE_S}, [whole(gpus=2)], 1000, 940, id="until the waiting job can start"),
        pytest.param({"submitted_s": LATE_S, "movable": False}, [whole(gpus=2)], 0, 160, id="its job cannot save yet"),
        pytest.param({"submitted_s": LATE_S}, [whole(gpus=2)], 0, None, id="its job is behind"),
        pytest.param({}, [whole(gpus=2, priority=5)], 0, None, id="or has a lower priority"),
    ],
)
def test_a_lease_that_is_about_to_end(job, queue, busy_s, left_s):
    lending = lender("n", 0, [busy_s]) if busy_s else lender("n", 1)
    made = planned(scene([on("a", "n", 0, **job)], [borrowed("n", 0, NOTICE_S)], [lending], queue))
    assert ends(made) == {("n", 0): left_s}
    assert gpus_after(made) == ({} if left_s else {"a": None})
    assert left_s or ("lease is ending" in made.changes[0].reason and asked(made) == [("a", False)])


def two_nodes(*jobs, queue):
    gpus = [borrowed(node, index) for node in "mn" for index in (0, 1)]
    return scene(jobs, gpus, [lender("m"), lender("n")], queue)


@pytest.mark.parametrize("policy", ["adaptive", "miso"])
def test_jobs_are_packed_to_free_a_node_however_much_they_lose(policy):
    jobs = [on(f"{node}{gpu}", node, gpu, floor=HALF, rates=STEEP, profiled=True) for node in "mn" for gpu in (0, 1)]
    made = planned(two_nodes(*jobs, queue=[whole(gpus=2)]), policy)
    assert ends(made) == {("m", 0): None, ("m", 1): None}
    assert {gpu_id[0] for gpu_id in gpus_after(made).values()} == {"n"}
    assert any("whole-GPU job W" in it.reason for it in made.changes)


def test_the_node_without_a_pinned_job_is_the_one_emptied():
    pinned = on("p", "m", 0, "1g.5gb", resizable=False, movable=False, ends_by_s=NOW_S + 60)
    made = planned(two_nodes(pinned, on("a", "n", 0), on("b", "n", 1), on("c", "m", 1), queue=[whole(gpus=2)]))
    assert ends(made) == {("n", 0): None, ("n", 1): None}


@pytest.mark.parametrize(
    ("floor", "extra"),
    [
        pytest.param(WHOLE, [], id="they do not fit"),
        pytest.param(HALF, [waiting("x", floor=WHOLE, submitted_s=EARLY_S)], id="an earlier MIG job waits"),
        pytest.param(HALF, [waiting("x", floor=WHOLE, submitted_s=LATE_S)], id="a later one waits"),
    ],
)
def test_nothing_is_packed_at_a_jobs_expense(floor, extra):
    jobs = [on(f"{node}{gpu}", node, gpu, floor=floor) for node in "mn" for gpu in (0, 1)]
    assert None not in ends(planned(two_nodes(*jobs, *extra, queue=[whole(gpus=2)]))).values()


@pytest.mark.parametrize(("count", "is_packed"), [(6, True), (7, False)])
def test_jobs_are_packed_to_no_more_than_three_a_gpu(count, is_packed):
    places = [(node, gpu, "3g.20gb", start) for start in (0, 4) for node in "mn" for gpu in (0, 1)]
    jobs = [on(str(number), *place) for number, place in enumerate(places[:count])]
    assert (None in ends(planned(two_nodes(*jobs, queue=[whole(gpus=2)]))).values()) == is_packed


@pytest.mark.parametrize("resizable", [False, True])
def test_a_job_that_ends_before_a_whole_gpu_job_could_start_keeps_its_gpu_until_then(resizable):
    job = waiting("a", floor=WHOLE, submitted_s=LATE_S, limit_s=3 * HOUR_S, resizable=resizable)
    made = planned(scene([job], [borrowed("n", 0)], [lender("n", 0, [5 * HOUR_S])], [whole(gpus=2)]))
    assert gpus_after(made) == {"a": ("n", 0)} and 3 * HOUR_S < ends(made)["n", 0] < 3.1 * HOUR_S


def test_a_quiet_pool_lists_few_free_gpus_and_counts_the_rest():
    class Watching:
        def plan(self, snapshot, memory):
            seen.append((len(snapshot.gpus), snapshot.gpu_count))
            return Plan()

    seen, lenders = [], [lender(f"n{number}", 4) for number in range(20)]
    PoolPlanner(Rules(), Watching()).plan(scene([waiting("a")], [], lenders), {})
    assert seen == [(8, 80)]
    made = planned(scene([waiting("a", nodes=frozenset({"n19"}))], [], lenders))
    assert "being borrowed" in made.waiting["a"]


def test_a_later_job_does_not_refill_a_gpu_that_a_whole_gpu_job_can_have_now():
    snapshot = scene([waiting("a")], [borrowed("n", 0)], [lender("n")], [whole()])
    assert (planned(snapshot).changes, ends(planned(snapshot))) == ((), {("n", 0): None})
    assert gpus_after(planned(snapshot, is_new=True)) == {"a": ("n", 0)}  # Slurm has just decided otherwise


def test_a_lease_won_by_an_early_job_does_not_go_to_a_late_one():
    early = waiting("early", floor=WHOLE, submitted_s=EARLY_S, rates=STEEP, total=10**7)
    late = waiting("late", floor=WHOLE, rates=STEEP, total=10)
    made = planned(scene([early, late], [borrowed("n", 0)], [lender("n")], [whole()]), is_new=True)
    assert list(gpus_after(made)) == ["early"]


def test_a_policy_that_ignores_the_leases_is_held_to_them():
    class Greedy:
        def plan(self, snapshot, memory):
            return Plan((Change("a", Place("n", 0, "7g.40gb", 0), "mine"),))

    gpus = borrowed("n", 0, preemptible=True), Gpu("n", 1, A100)
    snapshot = scene([waiting("a", resizable=False)], gpus, [lender("n")])
    assert PoolPlanner(Rules(), Greedy()).plan(snapshot, {}).changes == ()


START = Change("p", Place("n", 1, "7g.40gb", 0), "why")


@pytest.mark.parametrize(
    ("made", "fault"),
    [
        (Plan((START,)), "time limit ends after the GPU's lease"),
        (Plan((START,), lease_changes=(LeaseChange(("n", 1), None, "why"),)), "gives that GPU back"),
        (Plan((replace(START, place=replace(START.place, gpu=2)),)), "can be preempted"),
        (Plan(lease_changes=(LeaseChange(("n", 0), None, "why"),)), "while job a stays on it"),
        (Plan(lease_changes=(LeaseChange(("n", 0), NOW_S + 60, "why"),)), "before the time limit of job a"),
        (Plan(lease_changes=(LeaseChange(("n", 1), NOW_S, "why"),)), "later than Snapshot.now_s"),
        (Plan(lease_changes=(LeaseChange(("n", 1), None, "why"),) * 2), "more than one change"),
        (Plan(lease_changes=(LeaseChange(("n", 3), None, "why"),)), "not a borrowed GPU"),
        (Plan(lease_changes=(LeaseChange(("n", 1), None, "two\nlines"),)), "one line"),
        (Plan(lease_requests=("p",)), "tuple of LeaseRequest"),
        (Plan(lease_requests=(LeaseRequest("nobody", 60, "why"),)), "does not have"),
        (Plan(lease_requests=(LeaseRequest("p", math.inf, "why"),)), "finite time limit"),
        (Plan(lease_requests=(LeaseRequest("p", 60, "why", frozenset("x")),)), "only nodes that lend"),
        (Plan(lease_requests=(LeaseRequest("p", 60, "why"),) * 2), "the limit is 4"),
    ],
)
def test_a_plan_that_breaks_a_lease_rule_is_refused(made, fault):
    jobs = on("a", "n", 0, resizable=False, ends_by_s=NOW_S + 600), waiting("p", resizable=False, limit_s=2 * HOUR_S)
    gpus = borrowed("n", 0), borrowed("n", 1), borrowed("n", 2, 9 * HOUR_S, preemptible=True), Gpu("n", 3, A100)
    with pytest.raises(PlanRefused, match=fault):
        validate(scene(jobs, gpus, [lender("n")], max_leases=4), made)


@st.composite
def pools(draw):
    def choice(*options):
        return draw(st.sampled_from(options))

    snapshot = draw(snapshots())
    gpus = {
        gpu.id: replace(
            gpu, lease=choice(None, *(LeaseTerm(NOW_S + it, not choice(*range(6))) for it in (50, 900, 9000)))
        )
        for gpu in snapshot.gpus
    }
    jobs = []
    for job in snapshot.jobs:
        lease = job.place and gpus[job.place.gpu_id].lease
        ends_by_s = job.place and (lease.until_s - NOTICE_S if lease and not job.resizable else NOW_S + 10**5)
        facts = {"limit_s": choice(None, 60.0, 10**4), "limit_stretches": choice(False, True), "ends_by_s": ends_by_s}
        jobs.append(replace(job, preemptible=choice(False, True), **facts))
    lenders = [
        lender(node, choice(0, 0, 1, 2), choice((), (60,), (600, math.inf)), lends_at_once=choice(True, True, False))
        for node in ("n0", "n1")
    ]
    queue = [
        whole(f"W{number}", choice(1, 2), choice(1, 1, 2), priority=choice(1, 5000), limit_s=choice(None, 600.0))
        for number in range(choice(0, 1, 1, 3))
    ]
    pool = Pool(tuple(lenders), tuple(sorted(queue, key=rank_and_age)), choice(None, None, 2), NOTICE_S)
    return replace(snapshot, gpus=tuple(gpus.values()), jobs=tuple(jobs), pool=pool)


@pytest.mark.parametrize("policy", ["adaptive", "miso", "mps", "static-up", "whole"])
@settings(max_examples=100, derandomize=True)
@given(pools(), st.booleans())
def test_every_plan_keeps_the_lease_rules(policy, snapshot, is_new):
    made = planned(snapshot, policy, is_new=is_new)
    assert made == planned(snapshot, policy, is_new=is_new)
    assert len({it.job_id for it in made.lease_requests}) == len(made.lease_requests)
    places = {job.id: job.place for job in snapshot.jobs} | {it.job_id: it.place for it in made.changes}
    for gpu in (gpu for gpu in snapshot.gpus if gpu.lease):
        left_s = ends(made).get(gpu.id, gpu.lease.until_s - NOW_S)
        if any(place and place.gpu_id == gpu.id for place in places.values()):
            assert left_s > NOTICE_S and made.wake_at_s <= NOW_S + left_s - NOTICE_S
        elif not any(not job.place for job in snapshot.jobs) and not made.lease_requests:
            assert left_s is None


@pytest.mark.parametrize(("policy", "leases"), [("adaptive", 3), ("static", 3), ("whole", 7)])
def test_leases_are_queued_for_the_sizes_that_the_policy_cuts(policy, leases):
    jobs = [waiting(name) for name in "abcdefg"]
    assert len(planned(scene(jobs, [], [lender("n", busy_s=[HOUR_S] * 8)]), policy).lease_requests) == leases
