"""A `gpu:1` job is edited only as it is admitted, and the edit is undone unless the job starts."""

from dataclasses import replace

import pytest
from msgspec import structs

from slurm_miso.model.actions import GiveBack, Requeue, SubmitLease, Update
from slurm_miso.model.cluster import SlurmJob, State
from slurm_miso.model.geometry import Place
from slurm_miso.model.one_gpu_job import OneGpuJob, OneGpuQueue, SiteTerms
from slurm_miso.model.pool_listing import GpuJob
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.ticket import OwnRequest, Ticket
from slurm_miso.model.watched import RunEnd
from slurm_miso.policies.routing.router import Router
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.policies.routing.kinds import PRIOR, run, runs

SMALL = Place("n", 0, "1g.5gb", 0)
KIND, LIMIT_S = run(1).job_kind, 7200


class RoutingScene(PoolScene):
    """Three jobs of a proved kind wait. One GPU is borrowed, and a whole-GPU job has the other."""

    def __init__(self):
        super().__init__()
        self.config = replace(self.config, route_partitions=("*",))
        self.router, self.input_facts = Router(1.5, PRIOR), {"watched_nodes": frozenset({"n"})}
        self.lease("90", gpu=0, limit_s=10**6)
        self.wait("11", "12", "13")
        self.watch(*runs(5))

    def wait(self, *job_ids, opted_out=frozenset(), **facts):
        own = OwnRequest("gres/gpu:1", limit_s=LIMIT_S)
        ticket = Ticket("any", 900, routed="gpu", similar_digest=KIND.digest, own=own)
        usual = {"limit_s": LIMIT_S, "priority": 50, "eligible_s": 990}
        jobs = [SlurmJob(it, ticket, uid=1000, partitions=("p",), **usual) for it in job_ids]
        self.input_facts["one_gpu"] = OneGpuQueue(tuple(OneGpuJob(it, KIND, **facts) for it in jobs), opted_out)
        waiting = (GpuJob(it, 1, priority=50, submitted_s=900, partitions=("p",)) for it in job_ids)
        self.gpu_jobs = (GpuJob("1", 1, is_running=True, nodes=("n",)), *waiting)

    def watch(self, *watched):
        self.input_facts["watched_runs"] = watched

    def admit(self):
        (update,) = self.tick(("11", SMALL))
        self.jobs["11"] = replace(update.job, ticket=update.ticket, gated=False, priority=60)
        self.wait("12", "13")
        return update

    def offered(self):
        self.tick()
        return {job_id for job_id, job in self.seen.items() if not job.place}

    def given_back(self, **options):
        return [action.reason for action in self.tick(**options) if isinstance(action, GiveBack)]


@pytest.fixture
def scene():
    return RoutingScene()


def test_an_offer_changes_nothing_in_slurm_and_the_job_is_no_rival_of_its_own_slice(scene):
    assert scene.tick() == [] and scene.decision.actions == ()
    assert set(scene.seen) == {"11", "12", "13"} and not scene.snapshot.pool.waiting
    assert not any(job.resizable or job.may_share for job in scene.seen.values())
    assert scene.seen["11"].submitted_s == 900  # though it was held until 990, as whole-GPU jobs may have been


@pytest.mark.parametrize(
    ("difference", "offered"),
    [({"is_estimate": True}, 3), ({"allows_mps_caps": False}, 3), ({"name": "another card"}, 0)],
)
def test_a_card_that_was_never_borrowed_is_like_its_neighbour_of_the_same_name(scene, difference, offered):
    scene.models[1] = structs.replace(scene.models[0], **difference)
    assert len(scene.offered()) == offered


def test_one_edit_gives_the_slice_and_keeps_the_own_request_where_a_node_finds_it(scene):
    update = scene.admit()
    assert (update.node, update.compute, update.in_comment) == ("n", 1, True) and update.limit_s > LIMIT_S
    assert (update.ticket.own.per_node, update.ticket.proved_peak_mib) == ("gres/gpu:1", 2000)


def test_its_lease_stands_just_ahead_of_it_unless_an_older_job_ties_with_it(scene):
    scene.want_leases("11")
    assert [(it.priority, it.idle_s) for it in scene.tick() if isinstance(it, SubmitLease)] == [(51, 10)]
    scene.gpu_jobs += (GpuJob("10", 1, priority=50, submitted_s=800, partitions=("p",)),)
    assert [it.priority for it in scene.tick() if isinstance(it, SubmitLease)] == [50]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda it: it.watch(*runs(4)), id="four have been watched"),
        pytest.param(lambda it: it.watch(*runs(5), run(6, script=ScriptVerdict("x"))), id="the script has changed"),
        pytest.param(
            lambda it: it.watch(*runs(5), run(6, profile="1g", routed_kind="1", end=RunEnd.FAILED)), id="harm"
        ),
        pytest.param(lambda it: it.wait("11", "12", options=("--comment=whole-gpu",)), id="an opt-out"),
        pytest.param(lambda it: it.wait("11", "12", terms=SiteTerms(limit="gres/gpu of QOS q")), id="a limit"),
        pytest.param(lambda it: it.input_facts.update(watched_nodes=frozenset()), id="the watcher is silent"),
        pytest.param(lambda it: it.input_facts.update(edit_results={"11": "refused"}), id="the site refuses edits"),
    ],
)
def test_no_offer(scene, change):
    change(scene)
    assert not scene.offered()


def test_an_edit_is_undone_if_the_job_does_not_start_soon_and_the_node_is_then_left_alone(scene):
    scene.admit()
    assert not scene.given_back(after_s=5)
    assert "did not start it on n" in scene.given_back(after_s=20)[0] and not scene.offered()


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda it: setattr(it, "config", replace(it.config, route_partitions=())), "turned off"),
        (lambda it: it.wait("12", opted_out=frozenset({"11"})), "its owner has asked for a whole GPU"),
        (lambda it: it.edit("11", stopped_by="JobHeldUser"), "JobHeldUser"),
        (lambda it: it.leases.clear(), "the lease of its GPU has ended"),
        (lambda it: it.requeued("11"), "it has been requeued"),
    ],
)
def test_an_edit_is_undone_at_once(scene, change, why):
    scene.admit()
    change(scene)
    assert why in scene.given_back()[0]


def test_a_running_job_gets_its_nice_value_back_and_is_never_gated(scene):
    scene.admit()
    scene.edit("11", state=State.RUNNING)
    assert [(it.nice, it.gated) for it in scene.tick() if isinstance(it, Update)] == [(0, None)]


def test_a_job_is_run_again_just_before_its_time_limit_and_its_kind_is_left_alone(scene):
    scene.admit()
    scene.edit("11", state=State.RUNNING, used_s=LIMIT_S - 60)
    assert not any(isinstance(it, Requeue) for it in scene.tick()) and scene.offered()
    scene.edit("11", used_s=LIMIT_S - 10)
    assert any(isinstance(it, Requeue) for it in scene.tick()) and not scene.offered()
