"""What is remembered of a job, and for whom."""

from dataclasses import replace

import pytest

from slurm_miso.model.geometry import Place
from slurm_miso.model.history import Peak
from slurm_miso.model.messages import Phase
from tests.unit.daemon.control.scene import A100, RIGHT, WHOLE, Scene

SHARED = Place("n", 0, WHOLE.profile, 0, shared=True, part="1g.5gb")
SMALL = Peak(3000, peak_is_exact=True)


def submit(scene, job_id, place=None, like="kind", same="script", **facts):
    scene.add(job_id, place, **facts)
    scene.edit(job_id, ticket=replace(scene.jobs[job_id].ticket, similar_digest=like, exact_digest=same))


def run_to_its_end(scene, job_id, place=RIGHT, phase=Phase.RUNNING, like="kind", peaks=(SMALL,), **report):
    """`peaks` is empty for a job that fails, and None for one that is cancelled."""
    submit(scene, job_id, place, like)
    scene.says(job_id, phase, **{"rate": 5.0, "rate_s": 60, "batches": 700, "peak_mib": 3000, **report})
    scene.tick()
    del scene.jobs[job_id], scene.slices[job_id]
    scene.input_facts = {} if peaks is None else {"final_peaks": {job_id: peaks}}
    scene.tick()
    scene.input_facts = {}


def seen(scene, job_id, **facts):
    submit(scene, job_id, **facts)
    scene.tick()
    return scene.seen[job_id]


def smallest(job):
    return job.floor.smallest(A100).compute


@pytest.fixture
def scene():
    return Scene()


def test_the_same_job_starts_with_its_speed_memory_restart_cost_and_length(scene):
    run_to_its_end(scene, "1", save_s=50, startup_s=40)
    again = seen(scene, "2")
    assert [rate.batches_per_s for rate in again.like_rates] == [5.0]
    assert (smallest(again), again.restart_cost_s, again.total) == (1, 93, 700)


def test_other_users_and_other_kinds_get_nothing(scene):
    run_to_its_end(scene, "1")
    for job in (seen(scene, "2", uid=7), seen(scene, "3", like="other")):
        assert (job.like_rates, smallest(job), job.total) == ((), 3, None)


def test_siblings_share_speed_but_not_memory(scene):
    run_to_its_end(scene, "1_0")
    for sibling in (seen(scene, "1_1"), seen(scene, "2", same="another batch size")):
        assert sibling.like_rates and smallest(sibling) == 3
    assert smallest(seen(scene, "3_0")) == 1


@pytest.mark.parametrize(
    ("peaks", "compute"),
    [
        pytest.param((SMALL, Peak(7000, True), SMALL), 2, id="the largest stage counts"),
        pytest.param((SMALL, Peak(None, False)), 3, id="a stage has no peak"),
        pytest.param((Peak(3000, False),), 3, id="the peak was only sampled"),
        pytest.param((), 3, id="it failed"),
        pytest.param(None, 3, id="it was cancelled"),
    ],
)
def test_only_a_successful_end_with_known_peaks_proves_that_less_is_enough(scene, peaks, compute):
    run_to_its_end(scene, "1", peaks=peaks)
    assert smallest(seen(scene, "2")) == compute


def test_a_command_that_cannot_be_restarted_keeps_the_default_memory(scene):
    run_to_its_end(scene, "1", pinned_because="its script runs several programs at once")
    assert smallest(seen(scene, "2")) == 3


def test_a_job_that_is_still_running_proves_nothing(scene):
    submit(scene, "1", RIGHT)
    scene.says("1", Phase.RUNNING, rate=5.0, rate_s=60, peak_mib=3000, peak_is_exact=True)
    assert smallest(seen(scene, "2")) == smallest(scene.seen["1"]) == 3


def test_a_proof_does_not_fall_for_a_lighter_run_and_is_lost_at_a_failure(scene):
    run_to_its_end(scene, "1", peaks=(Peak(7000, True),))
    run_to_its_end(scene, "2")
    assert smallest(seen(scene, "3")) == 2
    run_to_its_end(scene, "4", peaks=())
    assert smallest(seen(scene, "5")) == 3


def test_a_job_that_passes_its_commands_peak_leaves_the_small_slice(scene):
    run_to_its_end(scene, "1", peaks=(Peak(1000, True),), peak_mib=1000)
    submit(scene, "2", Place("n", 0, "1g.5gb", 0))
    assert scene.tick() == []
    scene.says("2", Phase.RUNNING, rate=5.0, rate_s=60, peak_mib=3000, peak_is_exact=True)
    assert scene.tick() == ["save 2"] and smallest(scene.seen["2"]) == 3


def test_no_guess_lowers_the_floor_of_a_job_that_could_not_be_given_more(scene):
    run_to_its_end(scene, "1")
    assert smallest(seen(scene, "2", requeue=False)) == 3


def test_running_out_of_memory_is_remembered_but_never_bars_a_job(scene):
    run_to_its_end(scene, "1", phase=Phase.OUT_OF_MEMORY, peaks=(), peak_mib=None)
    assert smallest(seen(scene, "2")) == 7
    run_to_its_end(scene, "3", WHOLE, phase=Phase.OUT_OF_MEMORY, peaks=(), peak_mib=None)
    assert smallest(seen(scene, "4")) == 7


def test_an_unlike_job_replaces_its_history(scene):
    run_to_its_end(scene, "1")
    run_to_its_end(scene, "2", WHOLE, rate=1.0)
    assert [(rate.profile, rate.batches_per_s) for rate in seen(scene, "3").like_rates] == [(WHOLE.profile, 1.0)]


def test_history_is_bounded_in_size_and_age(scene):
    for number in range(120):
        run_to_its_end(scene, str(number), like=f"kind{number}")
    assert {it.id for it in scene.ledger.history.values()} == {f"kind{number}" for number in range(20, 120)}
    scene.tick(after_s=91 * 86400)
    assert not scene.ledger.history


def test_a_rate_under_mps_counts_only_if_the_server_lists_every_job(scene):
    for name in "12":
        submit(scene, name, SHARED)
        scene.says(name, Phase.RUNNING, rate=5.0, rate_s=60, can_save=False, under_mps=name == "1")
    scene.tick()
    assert not any(job.sampled or job.rates for job in scene.seen.values())
    scene.says("2", Phase.RUNNING, under_mps=True)
    scene.tick()
    assert all(job.sampled and not job.rates for job in scene.seen.values())


def test_jobs_leave_a_shared_slice_when_the_policy_has_changed(scene):
    submit(scene, "1", SHARED)
    assert scene.tick() == ["save 1"] and not scene.snapshot.gpus[0].open


def test_another_user_is_never_admitted_to_a_shared_slice(scene):
    scene.config = scene.config.with_policy("mps")
    submit(scene, "1", SHARED)
    scene.says("1", Phase.RUNNING, can_save=False)
    submit(scene, "2", ask="1", uid=7)
    submit(scene, "3", ask="1")
    assert scene.tick(("2", SHARED), ("3", SHARED)) == []
    assert scene.tick(("3", SHARED)) == ["admit 3"]
    assert scene.update().compute == 1
