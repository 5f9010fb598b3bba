"""How routed jobs are sized by the evidence of similar ones."""

from dataclasses import replace as with_facts
from functools import partial

import pytest
from msgspec.structs import replace

from slurm_miso.daemon.control.routing import evidence
from slurm_miso.model.cluster import GpuQuota
from slurm_miso.model.geometry import Place
from slurm_miso.model.history import Evidence
from slurm_miso.model.messages import HookState
from slurm_miso.model.ticket import Ticket, read_ticket, write_ticket
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.wrapper.shrunk_run import is_named_by, lacked_memory
from tests.unit.daemon.control.scene import A100, Scene

ON_WHOLE = WatchedRun(
    *("1", "1", 0, 0, "sweep", "n", 0.0, 100.0, A100.name, 40192, 2000, None, 20, "7g.40gb"),
    end=RunEnd.COMPLETED,
    routed_kind="k",
)
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


def on(profile, elapsed_s=100.0, **facts):
    share = round(A100.share(A100.profile(profile)), 4)
    return replace(ON_WHOLE, profile=profile, sm_share=share, began_s=1000.0, ended_s=1000 + elapsed_s, **facts)


def scene_with(*runs, jobs=1, **facts):
    scene = Scene()
    scene.hooks = HookState.PLUGIN
    scene.input_facts = {"watched_runs": runs, "watched_nodes": frozenset({"n"})}
    for number in range(jobs):
        add_routed(scene, str(10 + number), **facts)
    return scene


def add_routed(scene, job_id, place=None, ask="any", routed="gpu", **facts):
    scene.add(job_id, place, ask, timed=True, **facts)
    ticket = with_facts(scene.jobs[job_id].ticket, routed=routed, similar_digest="k", name="sweep", wrapped=False)
    scene.edit(job_id, ticket=ticket)


def sizes(scene):
    scene.tick()
    return [job.floor.smallest(A100).compute for job in scene.snapshot.jobs if not job.place]


@pytest.mark.parametrize(
    ("runs", "compute"),
    [
        pytest.param([], 7, id="no evidence"),
        pytest.param([ON_WHOLE], 1, id="a small job"),
        pytest.param([replace(ON_WHOLE, peak_mib=4800)], 2, id="memory needs a margin"),
        pytest.param([replace(ON_WHOLE, uid=5)], 7, id="another user's"),
        pytest.param([replace(ON_WHOLE, end=RunEnd.FAILED)], 7, id="one that died early"),
        pytest.param([replace(ON_WHOLE, is_partial=True)], 7, id="one that was not watched from its start"),
        pytest.param([ON_WHOLE, replace(ON_WHOLE, end=RunEnd.STOPPED, peak_mib=30000)], 7, id="any run's peak counts"),
        pytest.param([ON_WHOLE, on("1g.5gb", 140)], 1, id="slowed a little"),
        pytest.param([ON_WHOLE, on("1g.5gb", 300)], 3, id="slowed much"),
        pytest.param([ON_WHOLE, on("1g.5gb", 700)], 7, id="slowed in proportion"),
        pytest.param([ON_WHOLE, on("1g.5gb"), on("1g.5gb", end=RunEnd.OUT_OF_MEMORY)], 7, id="ran out of memory"),
        pytest.param([ON_WHOLE, on("1g.5gb", end=RunEnd.FAILED)], 7, id="failed on a slice"),
        pytest.param(
            [on("1g.5gb", 1, end=RunEnd.FAILED), *(on("7g.40gb", 100 + it) for it in range(5))], 1, id="long ago"
        ),
    ],
)
def test_the_size_that_evidence_justifies(runs, compute):
    assert sizes(scene_with(*runs)) == [compute]


@pytest.mark.parametrize("facts", [{"requeue": False}, {"batch": False}, {"run": 1}], ids=str)
def test_a_job_that_cannot_be_run_again_or_has_been_gets_a_whole_gpu(facts):
    assert sizes(scene_with(ON_WHOLE, on("1g.5gb"), **facts)) == [7]


def test_nothing_is_shrunk_while_a_node_could_not_run_it_again():
    unwatched = scene_with(ON_WHOLE)
    unwatched.input_facts["watched_nodes"] = frozenset()
    assert sizes(unwatched) == [7]


def test_a_kind_that_kept_a_whole_gpu_busy_is_not_tried_on_a_slice():
    scene = scene_with(ON_WHOLE)
    scene.input_facts["usual_use"] = evidence.usual_use([replace(ON_WHOLE, use=0.9, routed_kind="")])
    assert sizes(scene) == [7]


def test_a_new_size_is_tried_on_one_gpus_worth_of_jobs():
    scene = scene_with(ON_WHOLE, jobs=8)
    add_routed(scene, "2", Place("n", 0, "1g.5gb", 0))
    assert sizes(scene) == [1] * 6 + [7] * 2
    scene.input_facts["watched_runs"] = (on("1g.5gb"),)
    assert sizes(scene) == [1] * 8


@pytest.mark.parametrize(("hours", "compute"), [(1, 1), (6, 3), (20, 7)])
def test_a_job_gets_no_slice_on_which_its_longer_time_limit_would_not_be_allowed(hours, compute):
    scene = scene_with(ON_WHOLE, on("1g.5gb"), limit_s=hours * 3600)
    scene.max_time_s = {"p": 24 * 3600}
    assert sizes(scene) == [compute]


def test_evidence_is_the_same_however_often_a_run_is_delivered():
    runs = [on("1g.5gb", 100 + it) for it in range(12)]
    seen = [Evidence()]
    for run in runs * 2:
        seen.append(evidence.with_run(seen[-1], run))
    assert seen[12] == seen[24] and len(seen[12].runs) == 8


def test_a_static_name_gets_exactly_its_size_and_counts_as_one_toward_a_limit_on_that_name():
    scene, name = Scene(), "gres/gpu:2g.10gb of QOS normal"
    scene.cluster_facts = {"gpu_quotas": {name: GpuQuota(3, counts_jobs=True)}}
    for job_id, place in (("1", Place("n", 0, "2g.10gb", 0)), ("2", None)):
        add_routed(scene, job_id, place, "2g.10gb", "2g.10gb", compute=2, gpu_quotas=(name,))
    scene.tick()
    assert [it.name for it in A100.profiles if scene.seen["2"].floor.admits(A100, it)] == ["2g.10gb"]
    assert scene.snapshot.quotas == {name: 4}


def test_the_ticket_keeps_what_was_routed():
    ticket = Ticket("1g.10gb", 1, routed="nvidia_a100-sxm4-80gb_1g.10gb", card="nvidia_a100-sxm4-80gb")
    assert read_ticket(write_ticket(ticket)) == ticket


@pytest.mark.parametrize(
    ("files", "has_failed", "ran_out"),
    [
        pytest.param({"own": OOM}, True, True, id="its own log"),
        pytest.param({"own": f"Traceback (most recent call last)\n{OOM}done\n"}, False, True, id="the script went on"),
        pytest.param({"own": f"{OOM}" + "step\n" * 30}, False, False, id="the program recovered"),
        pytest.param({"own": "ValueError\n"}, True, False, id="another failure"),
        pytest.param({"own": "alloc: cudaMalloc failed: out of memory\n"}, True, True, id="other words"),
        pytest.param({"own": "srun: error: n1: task 0: Out Of Memory\n"}, True, False, id="RAM"),
        pytest.param({"own": "slurm-miso: If it runs out of GPU memory\n"}, True, False, id="our own notice"),
        pytest.param({"logs/train.log": OOM}, True, True, id="redirected"),
        pytest.param({"logs/train.log": OOM}, False, False, id="perhaps another job's"),
        pytest.param({"logs/task-4.log": OOM}, False, True, id="named after the task"),
        pytest.param({"all.log": OOM}, False, True, id="named by the script"),
        pytest.param({"slurm-8.out": OOM, "train.py": OOM}, True, False, id="no log of this job"),
    ],
)
def test_signs_of_a_lack_of_memory(tmp_path, files, has_failed, ran_out):
    (tmp_path / "logs").mkdir()
    (tmp_path / "own").write_text(OOM)  # from an earlier job
    for name, text in files.items():
        with (tmp_path / name).open("a") as file:
            file.write(text)
    is_named = partial(is_named_by, ("31", "30_4"), "python train.py &> all.log; cat logs/train.log")
    assert lacked_memory({tmp_path / "own": len(OOM)}, tmp_path, 0, has_failed=has_failed, is_named=is_named) == ran_out
