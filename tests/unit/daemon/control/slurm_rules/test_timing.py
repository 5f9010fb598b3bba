"""Reservations, deadlines and holds, as the daemon shows them to a policy."""

from dataclasses import replace

import pytest

from slurm_miso.model.cluster import State
from slurm_miso.model.reservation import Reservation
from slurm_miso.model.ticket import Budget
from slurm_miso.slurm.listings import parse_reservations
from tests.unit.daemon.control.scene import A100, LEFT, WHOLE, Scene

NOW_S, HOUR_S = 1000, 3600


def reservation(in_s, *flags, name="r", hours=4, **facts):
    start_s = NOW_S + in_s
    return Reservation(name, in_s <= 0, start_s + hours * HOUR_S, ("n",), False, start_s, frozenset(flags), **facts)


def scene_with(*reservations):
    scene = Scene()
    scene.config = replace(scene.config, default_memory="0%")
    scene.cluster_facts = {"reservations": reservations}
    return scene


def smallest(scene, job_id="1"):
    scene.tick()
    return scene.seen[job_id].floor.smallest(A100).compute if job_id in scene.seen else None


@pytest.mark.parametrize(("hours", "size"), [(0.9, None), (1.1, 7), (2.3, 4), (3, 3), (5, 2), (9, 1)])
@pytest.mark.parametrize("bound", ["maintenance", "deadline"])
def test_a_job_is_offered_only_the_sizes_on_which_it_finishes_in_time(bound, hours, size):
    in_s = int(hours * HOUR_S)
    scene = scene_with(*[reservation(in_s, "MAINT")] * (bound == "maintenance"))
    scene.add("1", timed=True, limit_s=HOUR_S, deadline_s=NOW_S + in_s if bound == "deadline" else None)
    assert smallest(scene) == size
    assert size or {"maintenance": "the reservation r", "deadline": "--deadline"}[bound] in scene.actions[0].reason


@pytest.mark.parametrize(
    ("reservations", "facts", "size"),
    [
        pytest.param([reservation(HOUR_S)], {"limit_s": None}, None, id="no time limit"),
        pytest.param([reservation(-9)], {}, None, id="someone else's"),
        pytest.param([reservation(-9, hours=99)], {"reservation": "r"}, 1, id="its own"),
        pytest.param([reservation(-9, hours=2)], {"reservation": "r"}, 7, id="its own, which ends soon"),
        pytest.param([reservation(60)], {"reservation": "r"}, None, id="its own, later"),
        pytest.param([reservation(-9), reservation(60, "MAINT", name="m")], {"reservation": "r"}, None, id="overlaid"),
        pytest.param([reservation(-9, "MAGNETIC", hours=99, uids={0})], {}, 1, id="magnetic"),
        pytest.param([reservation(-9, "MAGNETIC", uids={5})], {}, None, id="magnetic, for another user"),
        pytest.param([reservation(-9, "MAGNETIC", accounts={"a"})], {"account": "b"}, None, id="for another account"),
        pytest.param([reservation(-9, cores={"n": 4})], {}, 1, id="a few cores"),
        pytest.param([reservation(-9, cores={"n": 4})], {"cpus": 61}, None, id="cores that the job needs"),
        pytest.param([reservation(1800)], {"least_s": 600}, 7, id="--time-min"),
    ],
)
def test_each_kind_of_reservation(reservations, facts, size):
    scene = scene_with(*reservations)
    scene.add("1", timed=True, **{"limit_s": HOUR_S, **facts})
    assert smallest(scene) == size


def test_time_min_lowers_the_limit_to_what_is_left():
    scene = scene_with(reservation(1800))
    scene.add("1", timed=True, limit_s=HOUR_S, least_s=600)
    assert scene.tick(("1", WHOLE)) == ["admit 1"]
    assert scene.update().limit_s == 29 * 60


def test_a_running_job_is_not_moved_if_it_could_not_start_again():
    scene = scene_with(reservation(HOUR_S + 60, "MAINT"))
    scene.add("1", WHOLE, timed=True, limit_s=HOUR_S)
    scene.tick()
    assert not scene.seen["1"].movable


def test_a_job_is_not_requeued_if_slurm_would_end_it_for_its_deadline():
    scene = scene_with()
    scene.add("1", WHOLE, ask="3", timed=True, limit_s=10 * HOUR_S, used_s=9 * HOUR_S, deadline_s=NOW_S + 5 * HOUR_S)
    scene.tick()
    assert not scene.seen["1"].movable


def test_only_a_reservation_that_is_near_keeps_a_job_from_being_evicted():
    for in_s, finish_by_s in ((10 * HOUR_S, NOW_S + 10 * HOUR_S), (100 * HOUR_S, None)):
        scene = scene_with(reservation(in_s, "MAINT"))
        scene.add("1", WHOLE, timed=True, limit_s=HOUR_S)
        scene.tick()
        assert (scene.seen["1"].movable, scene.seen["1"].finish_by_s) == (True, finish_by_s)


def test_a_move_is_called_off_when_a_new_reservation_leaves_too_little_time():
    scene = scene_with()
    scene.add("1", WHOLE, timed=True, limit_s=HOUR_S)
    assert scene.tick(("1", LEFT)) == ["save 1"]
    scene.cluster_facts = {"reservations": (reservation(2 * HOUR_S, "MAINT"),)}
    assert scene.tick() == ["stay 1"]


def test_a_stretched_limit_is_taken_back_while_a_job_with_a_deadline_waits():
    scene = scene_with()
    scene.add("1", timed=True, limit_s=4 * HOUR_S, deadline_s=NOW_S + 5 * HOUR_S)
    scene.edit("1", ticket=replace(scene.jobs["1"].ticket, budget=Budget(HOUR_S, 0.25, 4 * HOUR_S)))
    assert scene.tick() == ["shorten 1"]
    scene.edit("1", ticket=scene.update().ticket, limit_s=scene.update().limit_s)
    assert (scene.tick(), scene.jobs["1"].limit_s, scene.seen["1"].limit_s) == ([], HOUR_S, HOUR_S)


def test_waiting_counts_only_while_a_job_is_eligible():
    scene = Scene()
    scene.add("1", stopped_by="JobHeldUser")
    scene.add("2", eligible_s=990)  # released while the daemon was down
    scene.tick()
    scene.edit("1", stopped_by="")
    scene.tick(after_s=500)
    assert [scene.seen[job_id].submitted_s for job_id in "12"] == pytest.approx([1400, 990])
    assert scene.jobs["1"].state is State.PENDING


def test_a_job_whose_own_licence_is_taken_is_not_planned():
    scene = Scene()
    scene.cluster_facts = {"free_licences": {"matlab": 1}}
    scene.add("1", own_licences=("matlab:2",))
    scene.add("2", own_licences=("matlab",))
    scene.tick()
    assert list(scene.seen) == ["2"]


def test_reservations_are_read_with_their_cores_and_their_users():
    (found,) = parse_reservations(
        "ReservationName=c StartTime=10 EndTime=20 Duration=00:00:10 Nodes=n[1-2] NodeCnt=2 CoreCnt=7 Features=(null) "
        "PartitionName=(null) Flags=SPEC_NODES,MAGNETIC   NodeName=n1 CoreIDs=0-3,8   NodeName=n2 CoreIDs=0-1 "
        "Users=root Groups=(null) Accounts=-guests Licenses=(null) State=ACTIVE BurstBuffer=(null) Watts=n/a"
    )
    assert (found.start_s, found.nodes, found.cores) == (10, ("n1", "n2"), {"n1": 5, "n2": 2})
    assert [found.attracts(*it) for it in ((0, "lab"), (0, "guests"), (1, "lab"))] == [True, False, False]
