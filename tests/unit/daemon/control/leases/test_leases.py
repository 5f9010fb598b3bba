"""The daemon's decisions about leases, tick by tick."""

from dataclasses import replace

import pytest

from slurm_miso.model.actions import CancelLease, EditLease, RenewLease, ReturnLease, SubmitLease
from slurm_miso.model.cluster import State
from slurm_miso.model.controls import Controls, Drain
from slurm_miso.model.lease import LeaseState
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.pool import LeaseChange, WholeGpuJob
from slurm_miso.model.pool_listing import GpuJob, LeaseStage
from slurm_miso.model.reservation import Reservation
from tests.unit.daemon.control.pool_scene import SCOPE, PoolScene
from tests.unit.daemon.control.scene import LEFT

GIVE_BACK = (LeaseChange(("n", 0), None, "it is empty"),)


@pytest.fixture
def scene():
    return PoolScene()


@pytest.fixture
def asking(scene):
    scene.add("1", priority=50)
    scene.want_leases("1")
    return scene


def pin(scene, job_id, **facts):
    scene.add(job_id, LEFT, **facts)
    scene.edit(job_id, ticket=replace(scene.jobs[job_id].ticket, wrapped=False))
    del scene.reports[job_id]


def test_one_lease_answers_a_request_until_its_gpu_is_shown(asking):
    assert asking.tick() == [SubmitLease(SCOPE, "job 1 waits", 51, 3600, 3600)]
    asking.lease("7", priority=51)
    assert asking.tick() == []
    asking.lease("7", gpu=0, state=None)
    assert asking.tick() == [] and asking.snapshot.gpus == () and asking.snapshot.pool.lenders[0].free_gpus == 2
    asking.lease("7", gpu=0)
    asking.want_leases()
    assert asking.kinds(("1", LEFT)) == ["Update"] and asking.snapshot.pool.lenders[0].free_gpus == 1
    assert asking.snapshot.gpus[0].lease.until_s == 4600


@pytest.mark.parametrize(("priority", "submitted_s", "expected"), [(50, 800, 50), (50, 950, 51), (60, 800, 51)])
def test_a_lease_wins_a_tie_only_where_its_job_would(asking, priority, submitted_s, expected):
    asking.gpu_jobs = (GpuJob("2", 1, priority=priority, submitted_s=submitted_s, partitions=("p",)),)
    assert asking.tick()[0].priority == expected


def test_a_spare_lease_stands_last(asking):
    asking.want_leases("1", is_spare=True)
    assert asking.tick()[0].priority == 1


def test_a_waiting_lease_follows_its_jobs_priority_and_goes_when_it_is_not_wanted(asking):
    asking.lease("7", priority=51, is_deferred=True)  # the daemon died between sbatch and scontrol
    assert [it.priority for it in asking.tick()] == [51]
    asking.lease("7", priority=51)
    asking.edit("1", priority=70)
    assert [it.priority for it in asking.tick()] == [71]
    asking.want_leases()
    assert asking.tick() == [CancelLease("7", "no job needs it now", only_if_waiting=True)]


def test_a_limit_that_the_site_rewrites_is_asked_for_once(asking):
    asking.lease("7", priority=51, limit_s=600)
    assert [it.limit_s for it in asking.tick()] == [3600]
    assert asking.tick() == []


def test_a_lease_fits_the_partition_and_may_be_shortened_to_its_job(asking):
    asking.edit("1", limit_s=600)
    asking.max_time_s = {"p": 1800}
    (lease,) = asking.tick()
    assert (lease.limit_s, lease.least_s) == (1800, 600 + asking.snapshot.pool.notice_s)


def test_the_cap_counts_running_and_waiting_leases(asking):
    asking.add("2")
    asking.config = replace(asking.config, max_leases=2)
    asking.lease("7", gpu=0)
    asking.want_leases("1")
    asking.lease("8", scope="another")
    assert asking.kinds() == ["CancelLease", "SubmitLease"]


def test_only_the_listed_partitions_lend(asking):
    asking.config = replace(asking.config, lease_partitions=("spare",))
    asking.want_leases()
    asking.tick()
    assert asking.snapshot.pool.lenders == ()
    asking.node = replace(asking.node, partitions=frozenset({"p", "spare"}))
    asking.want_leases("1")
    assert asking.tick()[0].scope.partitions == ("spare",)


def test_a_refused_lease_is_reported_and_tried_again_later(asking):
    asking.tick()
    asking.refusals = {SCOPE.digest: "Invalid account"}
    assert asking.tick() == [] and "Invalid account" in asking.problems
    assert "Invalid account" in asking.decision.reasons["1"] and not asking.snapshot.pool.lenders[0].lends_at_once
    assert asking.kinds(after_s=61) == ["SubmitLease"]


def test_a_lease_that_a_limit_holds_back_is_named_to_the_job_and_the_operator(asking):
    asking.lease("7", priority=51, reason="QOSMaxGRESPerUser", is_blocked=True)
    asking.tick()
    assert "QOSMaxGRESPerUser" in asking.problems and "job 7, pending" in asking.decision.reasons["1"]


@pytest.mark.parametrize(
    "facts",
    [
        {"state": LeaseState.UNUSABLE},
        {"state": LeaseState.RETURNING},
        {"state": LeaseState.STUCK},
        {"stage": LeaseStage.ENDING},
        {"stage": LeaseStage.WAITING},
    ],
)
def test_no_job_is_admitted_unless_slurm_and_the_node_agree_on_the_lease(scene, facts):
    scene.add("1")
    scene.lease("7", gpu=0, **facts)
    assert "Update" not in scene.kinds(("1", LEFT))


def test_a_gpu_that_is_being_given_back_takes_no_job(scene):
    scene.lease("7", gpu=0)
    scene.lease_changes = GIVE_BACK
    assert scene.tick() == [ReturnLease("7", "it is empty")]
    scene.lease_changes = ()
    scene.add("1")
    assert scene.tick(("1", LEFT)) == [] and scene.snapshot.pool.lenders[0].free_gpus == 2
    assert scene.kinds(after_s=3) == ["ReturnLease"]


def test_a_gpu_is_not_given_back_under_a_job(scene):
    scene.lease("7", gpu=0)
    scene.add("1", LEFT)
    scene.edit("1", state=State.COMPLETING)
    scene.lease_changes = GIVE_BACK
    assert scene.tick() == []


def test_a_lease_is_extended_to_cover_a_pinned_job_whose_limit_was_raised(scene):
    scene.lease("7", gpu=0)
    pin(scene, "1", limit_s=3000)
    assert scene.tick() == []
    scene.edit("1", limit_s=7200)
    (edit,) = scene.tick()
    assert isinstance(edit, EditLease) and edit.limit_s == pytest.approx(7200, abs=1)


def test_a_lease_does_not_run_out_under_a_job_that_is_slow_to_leave(scene):
    scene.lease("7", gpu=0, limit_s=120)
    scene.add("1", LEFT)
    assert scene.tick(after_s=50) == []
    assert scene.kinds(after_s=20) == ["EditLease"]


@pytest.mark.parametrize("facts", [{"stage": LeaseStage.ENDING}, {"state": LeaseState.RETURNING}])
def test_jobs_save_when_their_lease_ends_early(scene, facts):
    scene.add("1", LEFT)
    scene.lease("7", gpu=0, **facts)
    (action,) = scene.tick()
    assert action.instruction.verb == "save" and "lease" in action.instruction.reason


def test_an_admission_is_withdrawn_when_its_lease_ends(scene):
    scene.add("1", LEFT, gated=False)
    scene.edit("1", state=State.PENDING)
    scene.lease("7", gpu=0, stage=LeaseStage.ENDING)
    assert [it.verb for it in scene.tick()] == ["withdraw its admission"]


@pytest.mark.parametrize(
    ("mode", "lease", "expected"),
    [
        ("requeue", {"was_preempted": True}, ["Preempt"]),
        ("requeue", {"was_preempted": True, "is_in_grace": True}, []),
        ("requeue", {}, []),
        ("", {"was_preempted": True}, []),
    ],
)
def test_a_pinned_job_goes_with_its_lease_only_if_the_site_would_preempt_it(scene, mode, lease, expected):
    pin(scene, "1", preempt_mode=mode)
    scene.lease("7", gpu=0, stage=LeaseStage.ENDING, **lease)
    assert scene.kinds() == expected and "job 1 cannot be moved off n:0" in scene.problems


@pytest.mark.parametrize("fault", ["mode", "drain"])
def test_a_bad_gpu_is_held_while_the_next_lease_gets_a_good_one(asking, fault):
    if fault == "drain":
        asking.controls = Controls(drained={"n/0": Drain("")})
    asking.lease("7", gpu=0, state=LeaseState.UNUSABLE if fault == "mode" else LeaseState.READY, note="in use")
    assert asking.kinds() == ["SubmitLease"]
    assert ("GPU 0 of n cannot be borrowed: in use" in asking.problems) == (fault == "mode")
    asking.lease("8", gpu=1)
    asking.want_leases()
    assert [it.lease_id for it in asking.tick() if isinstance(it, ReturnLease)] == ["7"]


def test_a_node_whose_only_free_gpu_is_bad_is_left_alone_until_another_is_free(asking):
    asking.controls = Controls(drained={"n/0": Drain("")})
    asking.gpu_jobs = (GpuJob("2", 1, is_running=True, nodes=("n",)),)
    asking.lease("7", gpu=0)
    assert "ReturnLease" in asking.kinds()
    asking.leases, asking.lease_reports = {}, {}
    assert asking.tick() == [] and "of no use" in asking.decision.reasons["1"]
    asking.gpu_jobs = ()
    assert asking.kinds() == ["SubmitLease"]


def test_a_lease_that_its_node_never_reports_is_cancelled(asking):
    asking.lease("7", gpu=0, state=None)
    assert asking.tick() == []
    assert asking.kinds(after_s=61) == ["CancelLease"] and "did not report" in asking.problems


def test_a_lost_ledger_keeps_the_leases(asking):
    asking.lease("7", priority=51)
    asking.lease("8", gpu=0)
    asking.add("2", LEFT)
    asking.tick()
    asking.ledger = Ledger()
    assert asking.tick() == []


@pytest.mark.parametrize("facts", [{"exclusive": True}, {"cpus": 64}, {"ram_mib": 10**5}])
def test_a_job_that_leaves_no_room_for_a_lease_is_told_so(scene, facts):
    scene.add("1", **facts)
    scene.tick()
    assert scene.seen == {} and "whole node" in scene.decision.reasons["1"]


def test_the_planner_sees_the_whole_gpu_jobs_that_could_use_the_pool(scene):
    usual = {"partitions": ("p",), "submitted_s": 5}
    scene.gpu_jobs = (
        GpuJob("2", 1, priority=3, exclusive=True, **usual),
        GpuJob("3", 4, priority=9, **usual),
        GpuJob("4", 1, gpu_type="other", **usual),
        GpuJob("5", 1, partitions=("elsewhere",)),
        GpuJob("6", 1, is_running=True, nodes=("n",), limit_s=60, ends_s=2000),
    )
    scene.tick()
    assert scene.snapshot.pool.waiting == (WholeGpuJob("3", 5, 2, 2, priority=9), WholeGpuJob("2", 5, 2, priority=3))
    assert scene.snapshot.pool.lenders[0].busy_until_s == (2000,)


def test_an_admitted_job_is_put_ahead_of_the_jobs_that_wait_for_a_gpu_until_it_starts(scene):
    scene.add("1", priority=50, nice=5)
    scene.lease("7", gpu=0)
    scene.gpu_jobs = (GpuJob("2", 2, priority=80, partitions=("p",)), GpuJob("3", 2, priority=99, partitions=("q",)))
    (admission,) = scene.tick(("1", LEFT))
    assert (admission.nice, admission.ticket.own_nice) == (-26, 5)
    scene.edit("1", ticket=admission.ticket, gated=False, nice=-26, priority=81)
    assert scene.tick() == []
    scene.gpu_jobs = (GpuJob("4", 2, priority=90, partitions=("p",)),)
    assert [it.nice for it in scene.tick()] == [-36]
    scene.edit("1", state=State.RUNNING)
    assert [it.nice for it in scene.tick()] == [5]


def test_a_lease_ends_before_a_maintenance(asking):
    asking.edit("1", limit_s=300)
    asking.cluster_facts = {"reservations": (Reservation("maint", False, 9000, ("n",), False, start_s=2000),)}
    assert [(it.limit_s, it.least_s) for it in asking.tick()] == [(960, 720)]
    asking.want_leases()
    asking.add("1", LEFT, limit_s=300)
    asking.lease("7", gpu=0, limit_s=600)
    asking.lease_changes = (LeaseChange(("n", 0), 5000, "its jobs are still running"),)
    assert [it.limit_s for it in asking.tick()] == [940]
    asking.add("1", limit_s=300)
    asking.slices = {}
    assert asking.tick(("1", LEFT))[0].limit_s == 940


def test_a_lease_whose_gpu_cannot_be_restored_is_kept_alive(scene):
    scene.lease("7", gpu=0, state=LeaseState.STUCK, note="in use", limit_s=120)
    assert scene.tick() == [] and "cannot be given back to Slurm: in use" in scene.problems
    assert scene.kinds(after_s=70) == ["EditLease"]


def test_no_more_leases_wait_than_could_start_but_for_one_that_backfill_may(scene):
    for number in range(40):
        scene.add(str(number), priority=100 - number, limit_s=600 if number in (20, 30) else 7200)
    scene.want_leases(*scene.jobs)
    assert [it.priority for it in scene.tick()] == [101, 100, 81]


def test_a_lease_is_told_that_its_empty_gpu_is_still_wanted_before_a_job_is_admitted_to_it(asking):
    asking.want_leases()
    asking.lease("7", gpu=0)
    assert asking.tick(after_s=5) == [RenewLease("7")] and asking.tick() == []
    assert asking.kinds(("1", LEFT), after_s=5) == ["RenewLease", "Update"]


def test_the_leases_that_one_power_cut_ends_count_as_one_failure(asking):
    for lease_id in "45678":
        asking.lease(lease_id, gpu=0, state=None)
        asking.tick(after_s=1)
    asking.tick(after_s=55)
    for _ in range(8):
        asking.tick(after_s=1)
    setback = asking.ledger.lease_setbacks["n"]
    assert setback.count == 1 and setback.until_s < asking.now_s + asking.config.retry_s
