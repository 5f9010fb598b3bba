"""Jobs that wait in Slurm's own queue, and preemption between MIG jobs."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_miso.model.actions import Preempt, Update
from slurm_miso.model.cluster import CpuRequest, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.pool import LeaseChange
from slurm_miso.model.precedence import JobClass, PartitionRank, Precedence
from slurm_miso.slurm.precedence import parse_precedence
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import A100, LEFT, NODE, RIGHT, WHOLE, Scene

OWNER = {"partitions": ("owner",), "tier": 9}
SCAVENGER = {"tier": 1, "preempt_mode": "requeue"}
WAITING_FOR_CPUS = {"cpu_requests": frozenset({CpuRequest(frozenset("p"), 40, 0)})}


def scene_with(grace_s=0, exempt_s=0, **settings):
    scene = Scene()
    scene.config, scene.node = replace(scene.config, **settings), replace(NODE, partitions=frozenset({"p", "owner"}))
    ranks = {"p": PartitionRank(1, "requeue", grace_s), "owner": PartitionRank(9)}
    scene.cluster_facts = {"precedence": Precedence("partition", ranks, exempt_s=exempt_s)}
    return scene


def tick(scene, *wanted, **options):
    """Also makes the edits, as Slurm would."""
    done = scene.tick(*wanted, **options)
    for it in (it for it in scene.actions if isinstance(it, Update)):
        job = scene.jobs[it.job.id]
        scene.edit(job.id, ticket=it.ticket or job.ticket, gated=job.gated if it.gated is None else it.gated)
        if it.compute:
            scene.edit(job.id, compute=it.compute, mig_type=it.mig_type)
    return done + [
        f"{'warn' if it.only_warns else 'stop'} {it.job.id}" for it in scene.actions if isinstance(it, Preempt)
    ]


def add_pinned(scene, job_id, place, **facts):
    scene.add(job_id, place, compute=A100.profile(place.profile).compute, **facts)
    scene.edit(job_id, ticket=replace(scene.jobs[job_id].ticket, wrapped=False))
    del scene.reports[job_id]


@pytest.mark.parametrize(
    ("facts", "settings", "cluster", "claims"),
    [
        pytest.param({"tier": 1}, {}, {}, False, id="nothing threatens its turn"),
        pytest.param({"tier": 1}, {}, WAITING_FOR_CPUS, True, id="a plain job waits"),
        pytest.param({"tier": 1}, {"max_wait_s": 5}, {}, True, id="overdue"),
        pytest.param(OWNER, {}, {}, True, id="a higher tier"),
        pytest.param({"tier": 1}, {"order": "slurm"}, {}, True, id="exact order"),
    ],
)
def test_a_job_that_lacks_cpus_claims_them_where_its_turn_is_at_stake(facts, settings, cluster, claims):
    scene = scene_with(**settings)
    scene.node = replace(scene.node, partitions=frozenset({"p", *facts.get("partitions", ())}))
    scene.cluster_facts |= cluster
    scene.add("1", cpus=40, **facts)
    assert tick(scene) == ["queue 1"] * claims
    assert tick(scene, after_s=0.1 + 999 * claims) == []
    assert bool(scene.snapshot.gpus[0].blocked) == claims and scene.jobs["1"].waiting


def test_a_claim_is_withdrawn_when_its_job_is_held():
    scene = scene_with()
    scene.add("1", cpus=40, **OWNER)
    tick(scene)
    scene.edit("1", stopped_by="JobHeldUser")
    assert tick(scene) == ["withdraw 1"]


def test_no_job_is_moved_where_a_pending_job_would_take_its_cpus():
    scene = scene_with()
    scene.add("1", WHOLE, cpus=32)
    tick(scene)
    assert scene.seen["1"].movable
    scene.cluster_facts |= WAITING_FOR_CPUS
    tick(scene)
    assert not scene.seen["1"].movable


def test_an_admitted_job_keeps_its_turn_behind_a_plain_job():
    scene = scene_with()
    scene.cluster_facts |= WAITING_FOR_CPUS
    scene.add("1", tier=1)
    assert tick(scene, ("1", RIGHT)) == ["admit 1"]
    scene.edit("1", reason="Priority")
    assert (tick(scene, after_s=5), tick(scene, after_s=999), scene.jobs["1"].claim) == (["queue 1"], [], RIGHT)


def test_slurm_is_left_to_preempt_where_it_cannot_free_the_wrong_slots():
    scene = scene_with()
    add_pinned(scene, "1", RIGHT, **SCAVENGER)
    scene.add("2", ask="7", **OWNER)
    assert (tick(scene), scene.jobs["2"].claim) == (["queue 2"], WHOLE)


def test_otherwise_the_daemon_stops_the_job_in_the_way_after_its_grace_time():
    scene = scene_with(grace_s=30)
    add_pinned(scene, "1", LEFT, **OWNER)
    add_pinned(scene, "2", RIGHT, **SCAVENGER)
    scene.add("3", ask="1", **OWNER)
    assert [tick(scene, after_s=it) for it in (1, 20, 20)] == [["warn 2"], [], ["stop 2"]]
    scene.edit("2", state=State.COMPLETING)
    assert tick(scene) == []


def test_a_victim_that_can_save_does_so():
    scene = scene_with()
    add_pinned(scene, "1", LEFT, **OWNER)
    scene.add("2", RIGHT, compute=3, **SCAVENGER)
    scene.add("3", ask="1", **OWNER)
    assert (tick(scene), tick(scene)) == (["save 2"], [])


@pytest.mark.parametrize(
    ("victim", "exempt_s"),
    [({"tier": 1}, 0), ({**SCAVENGER, "preempt_mode": "suspend"}, 0), (SCAVENGER, 60), (OWNER, 0)],
    ids=["PreemptMode=OFF", "suspend", "PreemptExemptTime", "the same tier"],
)
def test_only_what_the_site_allows_is_preempted(victim, exempt_s):
    scene = scene_with(exempt_s=exempt_s)
    add_pinned(scene, "1", WHOLE, **victim)
    scene.add("2", ask="1", **OWNER)
    assert tick(scene) == []


def test_nothing_is_preempted_while_a_slice_is_free():
    scene = scene_with()
    add_pinned(scene, "1", LEFT, **SCAVENGER)
    scene.add("2", ask="3", **OWNER)
    assert tick(scene) == []


@pytest.mark.parametrize("has_bystander", [False, True])
def test_no_claim_waits_behind_a_job_whose_epilog_would_make_slurm_preempt_a_bystander(has_bystander):
    scene = scene_with(order="slurm")
    scene.cluster_facts["plain_running"] = frozenset([JobClass(("p",), "")] * has_bystander)
    add_pinned(scene, "1", WHOLE, **OWNER)
    scene.add("2", ask="7", **OWNER)
    assert tick(scene) == ["queue 2"] * (not has_bystander)


def test_a_claim_is_not_sent_ahead_of_a_better_jobs_admission():
    scene = scene_with(order="slurm")
    scene.add("1", ask="7")
    scene.add("2", ask="7")
    assert tick(scene, ("1", WHOLE)) == ["admit 1"]
    assert tick(scene) == ["queue 2"]


@pytest.mark.parametrize(("order", "claims"), [("slurm", True), ("worth", False)])
def test_in_exact_order_a_dependent_job_queues_before_its_release(order, claims):
    scene = scene_with(order=order)
    add_pinned(scene, "1", WHOLE, **OWNER)
    scene.add("2", ask="7", stopped_by="Dependency", **OWNER)
    assert tick(scene) == ["queue 2"] * claims


def test_a_borrowed_gpu_is_not_given_back_under_a_claim():
    scene = PoolScene()
    scene.cluster_facts = WAITING_FOR_CPUS
    scene.lease("7", gpu=0)
    scene.add("1", ask="7", cpus=40, limit_s=600)
    scene.lease_changes = (LeaseChange(("n", 0), None, "no job needs it"),)
    assert scene.kinds() == ["Update"]
    del scene.jobs["1"]
    assert "ReturnLease" in scene.kinds()


def test_a_move_waits_until_the_claims_on_its_gpu_have_gone():
    scene = scene_with(order="slurm")
    scene.add("1", WHOLE, compute=7)
    scene.add("2", ask="3")
    assert tick(scene) == ["queue 2"]
    assert [tick(scene, ("1", LEFT), ("2", RIGHT)) for _ in range(2)] == [["withdraw 2"], ["save 1"]]


_JOBS = st.tuples(st.sampled_from("12347"), st.booleans(), st.sampled_from([1, 40]))
_LAYOUTS = [WHOLE], [LEFT], [LEFT, RIGHT], [Place("n", 0, "1g.5gb", 2), RIGHT], []


@given(st.sampled_from(_LAYOUTS), st.lists(_JOBS, max_size=6), st.sampled_from(["worth", "slurm"]))
def test_slurm_can_never_start_two_jobs_whose_places_overlap(layout, arrivals, order):
    scene = scene_with(order=order)
    for number, place in enumerate(layout):
        add_pinned(scene, str(number), place, **SCAVENGER)
    for number, (ask, is_owner, cpus) in enumerate(arrivals, 10):
        scene.add(str(number), ask=ask, cpus=cpus, **(OWNER if is_owner else SCAVENGER))
        for _ in range(2):
            tick(scene)
            places = [place for job in scene.jobs.values() if (place := job.place or job.claim)]
            for at, one in enumerate(places):
                for other in (it for it in places[:at] if it.slots(A100) & one.slots(A100)):
                    assert one.slice_profile(A100).compute + other.slice_profile(A100).compute > 7


def test_the_rules_of_preemption_by_qos_are_read():
    settings = {"PreemptType": "preempt/qos", "PreemptMode": "REQUEUE", "PreemptExemptTime": "00:01:00"}
    listing = (
        "normal||cluster|0|00:00:00|\nlow||cluster|1|00:00:30|\nspot||cancel|0|00:00:00|\nhigh|low,spot|cluster|9||\n"
    )
    found = parse_precedence(settings, [], listing)
    assert [found.preempt_mode((), qos) for qos in ("normal", "low", "spot")] == ["", "requeue", "cancel"]
    assert (found.qos["low"].grace_s, found.exempt_s) == (30, 60)
