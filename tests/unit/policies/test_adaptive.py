"""The planner, on small scenes and on random clusters."""

from collections import Counter, defaultdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from slurm_miso.model.geometry import Place
from slurm_miso.model.plan import Rules
from slurm_miso.model.snapshot import Floor, Gpu, Job, Node, Snapshot
from slurm_miso.policies import make_policy, validate
from slurm_miso.policies.adaptive import Adaptive
from slurm_miso.policies.registry import definition_of
from slurm_miso.policies.speed.estimator import Prior
from slurm_miso.simulator.traces.profiles import miso_curves
from tests.unit.policies.scenes import (
    A100,
    FLAT,
    HALF,
    MODELS,
    NOW_S,
    PRIOR,
    STEEP,
    WHOLE,
    plan,
    rates,
    running,
    sizes,
    waiting,
)


@pytest.mark.parametrize(
    ("jobs", "expected"),
    [
        pytest.param([waiting("a")], {"a": "7g"}, id="a lone job gets the whole GPU"),
        pytest.param([waiting("a", resizable=False)], {"a": "4g"}, id="a pinned job leaves half of the only GPU"),
        pytest.param([waiting("a", resizable=False, names_its_size=True)], {"a": "1g"}, id="or gets the size it named"),
        pytest.param(
            [waiting("a", resizable=False, names_its_size=True, rates=rates(1e-9, 1, 1, 1, 1))],
            {"a": "1g"},
            id="however slow it is there",
        ),
        pytest.param([waiting("a", floor=WHOLE), waiting("b", floor=WHOLE)], {"a": "7g"}, id="the earlier goes first"),
        pytest.param(
            [waiting("a", floor=WHOLE), waiting("b", floor=WHOLE, priority=3)], {"b": "7g"}, id="or the higher"
        ),
        pytest.param(
            [running("a", "7g.40gb", floor=HALF), waiting("b", floor=HALF)], {"a": "3g", "b": "4g"}, id="shrink"
        ),
        pytest.param(
            [running("a", "7g.40gb", floor=HALF, rates=STEEP, total=7 * 36_000), waiting("b", floor=HALF)],
            {"a": "4g", "b": "3g"},
            id="a ten-hour job is not put out for a newcomer",
        ),
        pytest.param(
            [running("a", "7g.40gb", floor=WHOLE, worked_s=60), waiting("b", floor=WHOLE)],
            {},
            id="nor is a job that has just begun, for its twin",
        ),
        pytest.param([running("a", "3g.20gb", 4, rates=STEEP)], {"a": "7g"}, id="a job that gains grows"),
        pytest.param([running("a", "1g.5gb", rates=FLAT)], {}, id="a job that gains nothing stays"),
        pytest.param(
            [running("a", "3g.20gb", rates=STEEP, total=60, batches=1)], {}, id="so does one that is nearly done"
        ),
        pytest.param(
            [running("a", "4g.20gb", rates=STEEP, restart_cost_s=900)], {}, id="and one that is slow to restart"
        ),
        pytest.param([running("a", "1g.5gb", rates=STEEP, restarts=20)], {}, id="and one at the cap"),
        pytest.param(
            [running("a", "4g.20gb", rates=rates(3, 5, 8, 9, 10)), waiting("b")],
            {"b": "3g"},
            id="free room is used first",
        ),
        pytest.param(
            [running("a", "4g.20gb", rates=STEEP), running("b", "3g.20gb", 4, rates=FLAT, total=20), waiting("c")],
            {},
            id="a newcomer waits two seconds for a slice",
        ),
    ],
)
def test_scenes(jobs, expected):
    assert sizes(plan(*jobs)) == expected


@pytest.mark.parametrize(("gpus", "jobs", "whole"), [(10, 1, 1), (10, 8, 8), (10, 12, 4), (10, 16, 0), (2, 2, 1)])
def test_pinned_jobs_get_whole_gpus_only_from_what_is_spare(gpus, jobs, whole):
    pinned = [waiting(str(number), resizable=False, floor=HALF, rates=STEEP) for number in range(jobs)]
    made = sizes(plan(*pinned, gpus=[Gpu("n", index, A100) for index in range(gpus)]))
    assert len(made) == jobs and list(made.values()).count("7g") == whole


@pytest.mark.parametrize(("needs", "whole"), [({"cpus": 16}, 4), ({"ram_mib": 1000}, 4), ({"cpus": 8}, 0)])
def test_a_pinned_job_that_takes_a_gpus_cpus_or_ram_gets_all_of_that_gpu(needs, whole):
    pinned = [waiting(str(number), resizable=False, floor=HALF, rates=STEEP, **needs) for number in range(12)]
    gpus, nodes = [Gpu("n", index, A100) for index in range(4)], {"n": Node(64, 4000, 16, 1000)}
    assert list(sizes(plan(*pinned, gpus=gpus, nodes=nodes)).values()).count("7g") == whole


@pytest.mark.parametrize(
    ("job", "facts"),
    [
        pytest.param({}, {"rules": Rules(pinned_may_grow=False)}, id="by the site's choice"),
        pytest.param({"quotas": ("lab",)}, {"quotas": {"lab": 7}}, id="under a limit on gres/mig"),
    ],
)
def test_a_pinned_job_keeps_to_its_floor(job, facts):
    assert sizes(plan(waiting("a", resizable=False, **job), **facts)) == {"a": "1g"}


def test_of_two_pinned_jobs_the_one_with_the_shorter_limit_goes_first():
    jobs = (waiting(name, resizable=False, floor=WHOLE, limit_s=it) for name, it in (("long", 9000), ("short", 600)))
    assert list(sizes(plan(*jobs))) == ["short"]


@pytest.mark.parametrize(("restarts", "grows"), [(18, True), (19, False)])
def test_a_jobs_last_restart_is_kept_for_a_large_slice(restarts, grows):
    job = running("a", "1g.5gb", rates=STEEP, restarts=restarts, restart_cost_s=1.0, submitted_s=NOW_S - 9000)
    assert bool(plan(job, running("b", "3g.20gb", 4, movable=False, submitted_s=NOW_S - 9000)).changes) == grows
    assert sizes(plan(job)) == {"a": "7g"}


def test_a_half_goes_where_it_strands_nothing():
    assert plan(waiting("a", resizable=False, floor=HALF, names_its_size=True)).changes[0].place.start == 4


def test_two_jobs_on_two_gpus_trade_places():
    made = plan(
        running("flat", "4g.20gb", rates=FLAT),
        running("steep", "2g.10gb", 4, gpu=1, rates=STEEP),
        gpus=[Gpu("n", 0, A100, blocked=0xF0), Gpu("n", 1, A100, blocked=0xCF)],
    )
    assert sizes(made) == {"steep": "4g", "flat": "2g"}


def test_the_reasons_name_the_cause():
    made = plan(running("a", "7g.40gb", floor=HALF), waiting("b", floor=HALF))
    assert "job b gains more" in next(change.reason for change in made.changes if change.job_id == "a")
    assert "cannot be moved" in plan(running("a", "7g.40gb", movable=False), waiting("b")).waiting["b"]
    assert "8 CPUs" in plan(waiting("b", cpus=8), nodes={"n": Node(4, 1000)}).waiting["b"]


def test_a_limit_on_slices_caps_the_size():
    assert sizes(plan(waiting("a", quotas=("lab",)), quotas={"lab": 2})) == {"a": "2g"}


@pytest.mark.parametrize("small", [{"resizable": False}, {}], ids=["pinned", "resizable"])
@pytest.mark.parametrize("big", [{"floor": WHOLE}, {"cpus": 7}], ids=["the whole GPU", "all CPUs"])
def test_p7_a_large_job_starts_despite_an_endless_stream_of_small_ones(small, big):
    policy = make_policy("adaptive", Rules(max_wait_s=1000), PRIOR)
    jobs, ends_s = [], {}
    for now_s in range(0, 2000, 10):
        jobs = [job for job in jobs if ends_s.get(job.id, now_s + 1) > now_s]
        jobs.append(Job(str(now_s), now_s, priority=100, cpus=1, **small) if now_s != 100 else Job("big", now_s, **big))
        free = Node(7 - sum(job.cpus for job in jobs if job.place), 0)
        snapshot = Snapshot(now_s, (Gpu("n", 0, A100),), tuple(jobs), {"n": free})
        jobs = list(applied(snapshot, policy.plan(snapshot, {})).jobs)
        for job in jobs:
            if job.place:
                ends_s.setdefault(job.id, now_s + 70)
        if "big" in ends_s:
            break
    assert 1100 <= now_s <= 1100 + 80


@st.composite
def snapshots(draw):
    gpus, jobs = [], []

    def add_job(place=None, fits=None):
        resizable = draw(st.booleans() | st.just(True))
        floors = [Floor(), HALF, Floor(9000), Floor(30_000), Floor(compute=3), Floor(10**6)]
        job = Job(
            id=str(len(jobs)),
            submitted_s=NOW_S - draw(st.sampled_from([0, 50, 5000, 90_000])),
            floor=draw(st.sampled_from([floor for floor in floors if not fits or floor.admits(*fits)])),
            place=place,
            resizable=resizable,
            movable=not place or (resizable and draw(st.booleans() | st.just(True))),
            started=bool(place) or draw(st.booleans()),
            restarts=draw(st.sampled_from([0, 0, 3, 20])),
            restart_cost_s=draw(st.sampled_from([0.0, 30.0, 600.0])),
            total=draw(st.sampled_from([None, 30, 1000, 10**6])),
            rates=draw(st.sampled_from([(), FLAT, STEEP, STEEP[1:2]])),
            priority=draw(st.sampled_from([1, 1, 1000])),
            cpus=draw(st.integers(1, 4)),
            ram_mib=draw(st.sampled_from([0, 1000])),
            nodes=draw(st.sampled_from([None, None, frozenset({place.node if place else "n0"})])),
        )
        jobs.append(job)

    for index in range(draw(st.integers(1, 4))):
        model, taken, blocked = draw(st.sampled_from(MODELS[:1] + MODELS)), 0, 0
        for _ in range(draw(st.integers(0, 5))):
            profile = draw(st.sampled_from(model.profiles))
            start = draw(st.sampled_from(profile.starts))
            if not taken & profile.mask(start):
                taken |= profile.mask(start)
                if draw(st.integers(0, 7)):
                    add_job(Place(f"n{index // 2}", index, profile.name, start), (model, profile))
                else:
                    blocked |= profile.mask(start)
        gpus.append(Gpu(f"n{index // 2}", index, model, blocked, open=bool(draw(st.integers(0, 7)))))
    for _ in range(draw(st.integers(0, 6))):
        add_job()
    nodes = {
        name: Node(draw(st.sampled_from([0, 3, 100])), draw(st.sampled_from([1000, 10**5]))) for name in ("n0", "n1")
    }
    return Snapshot(NOW_S, tuple(gpus), tuple(jobs), nodes)


def applied(snapshot, made):
    places = {change.job_id: change.place for change in made.changes}
    jobs, nodes = [], dict(snapshot.nodes)
    for job in snapshot.jobs:
        if job.id in places:
            for sign, place in ((1, job.place), (-1, places[job.id])):
                if place:
                    node = nodes[place.node]
                    nodes[place.node] = Node(node.free_cpus + sign * job.cpus, node.free_ram_mib + sign * job.ram_mib)
            job = replace(job, place=places[job.id], started=True, movable=job.resizable or not places[job.id])
        jobs.append(job)
    return replace(snapshot, jobs=tuple(jobs), nodes=nodes)


@pytest.mark.parametrize(
    ("name", "rules"),
    [
        *((name, Rules()) for name in ("adaptive", "miso", "mps", "static", "static-up", "whole")),
        ("adaptive", Rules(order="fifo", max_load=0.5)),
        ("adaptive", Rules(order="las", kept_sizes=(2, 1))),
    ],
)
@settings(max_examples=150)
@given(snapshots())
def test_every_plan_keeps_the_promises(name, rules, snapshot):
    jobs = (replace(job, user=int(row > 3), urgent=row % 3 == 1) for row, job in enumerate(snapshot.jobs))
    snapshot = replace(snapshot, jobs=tuple(jobs))
    made = make_policy(name, rules, PRIOR).plan(snapshot, {})
    validate(snapshot, made, uses_mps=definition_of(name).uses_mps)
    assert made == make_policy(name, rules, Prior(miso_curves().values())).plan(snapshot, {})
    gpus, before, after = (
        {gpu.id: gpu for gpu in snapshot.gpus},
        {job.id: job for job in snapshot.jobs},
        applied(snapshot, made),
    )
    assert max(Counter(change.job_id for change in made.changes).values(), default=1) == 1
    for change in made.changes:
        job = before[change.job_id]
        assert change.reason and change.place != job.place
        if job.place:
            assert job.resizable and job.movable and gpus[job.place.gpu_id].open
            assert name != "adaptive" or job.restarts < Rules().max_restarts
        if change.place:
            gpu = gpus[change.place.gpu_id]
            profile = gpu.model.profile(change.place.profile)
            assert gpu.open and change.place.start in profile.starts and job.floor.admits(gpu.model, profile)
            assert job.nodes is None or gpu.node in job.nodes
    taken = {gpu.id: gpu.blocked for gpu in snapshot.gpus}
    sharers = defaultdict(list)
    for job in (job for job in after.jobs if job.place and job.place.shared):
        sharers[replace(job.place, part="")].append(job)
    for place, jobs in sharers.items():
        model = gpus[place.gpu_id].model
        parts = [model.profile(job.place.part) for job in jobs]
        assert len({job.user for job in jobs}) == 1 and all(
            map(Floor.admits, (job.floor for job in jobs), [model] * 7, parts)
        )
        # On a B200, the published memory of a 3g and a 4g adds up to 512 MiB more than that of the 7g.
        assert sum(it.memory_mib for it in parts) <= model.whole.memory_mib + 512 * (model.name == "B200")
        assert sum(it.compute for it in parts) <= model.whole.compute
    for place in [*sharers, *(job.place for job in after.jobs if job.place and not job.place.shared)]:
        slots = gpus[place.gpu_id].model.profile(place.profile).mask(place.start)
        assert not slots & taken[place.gpu_id]
        taken[place.gpu_id] |= slots
    assert all(node.free_cpus >= 0 and node.free_ram_mib >= 0 for node in after.nodes.values())


@pytest.mark.parametrize("first", ["adaptive", "miso", "mps", "static-up"])
@settings(max_examples=120)
@given(snapshots(), st.randoms(use_true_random=True))
def test_no_built_in_plan_is_refused_as_limits_floors_and_the_policy_change(first, snapshot, random):
    """A refusal would stop the daemon from starting any job."""
    name, memory = first, {}
    for _ in range(6):
        jobs = []
        for job in snapshot.jobs:
            floor = random.choice([job.floor] * 12 + [Floor(), HALF, replace(job.floor, most_compute=3)])
            facts = {"sampled": random.random() < 0.9, "may_share": random.random() < 0.95}
            jobs.append(replace(job, floor=floor, quotas=("lab",) * (int(job.id) % 3 > 0), **facts))
        uses_mps = definition_of(name).uses_mps
        closed = set() if uses_mps else {job.place.gpu_id for job in jobs if job.place and job.place.shared}
        gpus = tuple(replace(gpu, open=gpu.open and gpu.id not in closed) for gpu in snapshot.gpus)
        snapshot = replace(snapshot, gpus=gpus, jobs=tuple(jobs), quotas={"lab": random.choice([-1, 0, 2, 5, 50])})
        made = make_policy(name, Rules(), PRIOR).plan(snapshot, memory)
        validate(snapshot, made, uses_mps=uses_mps)
        snapshot, memory = applied(snapshot, made), made.memory
        if random.random() < 0.15:
            name, memory = random.choice(["adaptive", "miso", "mps", "static", "whole"]), {}


@settings(max_examples=300)
@given(snapshots())
def test_a_settled_cluster_stays_settled(snapshot):
    """Who is overdue, and who hopes for which slice, can change with a plan. So it may take a few."""
    policy = make_policy("adaptive", Rules(), PRIOR)
    for _ in range(4):
        snapshot = applied(snapshot, policy.plan(snapshot, {}))
    assert policy.plan(snapshot, {}).changes == ()


@settings(max_examples=200)
@given(snapshots())
def test_otherwise_one_plan_settles_it(snapshot):
    jobs = tuple(replace(job, total=job.total and 10**6) for job in snapshot.jobs)
    snapshot = replace(snapshot, jobs=jobs, nodes=dict.fromkeys(snapshot.nodes, Node(100, 10**6)))
    policy = Adaptive(Rules(max_wait_s=1e9), PRIOR)  # alone, since keeping Slurm's order may take a further plan
    assert policy.plan(applied(snapshot, policy.plan(snapshot, {})), {}).changes == ()
