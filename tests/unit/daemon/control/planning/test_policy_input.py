"""What the policy is shown: each job's floor, whether it can move, and the depth of the queue."""

import pytest

from slurm_miso.model.controls import Controls, Hold
from slurm_miso.model.geometry import Place
from slurm_miso.model.messages import Phase
from tests.unit.daemon.control.scene import A100, LEFT, WHOLE

WATCHED = {"sees_failed_allocations": True}


@pytest.mark.parametrize(
    ("policy", "limit", "size", "expected"),
    [
        ("adaptive", None, 3, ["save 1"]),
        ("static", None, 3, ["save 1"]),
        ("static", None, 7, []),
        ("whole", None, 3, []),
        ("mps", None, 3, []),
        ("adaptive", 4, 7, []),
    ],
)
def test_a_hold_stops_a_job_only_for_a_size_that_it_can_have(scene, policy, limit, size, expected):
    scene.add("1", LEFT, ask="1", most_compute=limit)
    scene.config, scene.controls = scene.config.with_policy(policy), Controls(holds={"1": Hold(900, size)})
    assert scene.tick() == expected


@pytest.mark.parametrize(("total", "movable"), [(4, True), (2, True), (1, False)])
def test_a_job_that_cannot_shrink_to_a_lowered_limit_is_left_running(scene, total, movable):
    scene.add("1", LEFT, ask="2", compute=4, quotas=("user",))
    scene.quotas = {"user": total}
    scene.tick()
    assert scene.seen["1"].movable == movable


@pytest.mark.parametrize(
    ("ask", "report", "smallest"),
    [
        ("any", {}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 2, **WATCHED}, "3g.20gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20, **WATCHED}, "1g.5gb"),
        ("any", {"peak_mib": 3000, "rate_s": 20, "pinned_because": "a trap", **WATCHED}, "3g.20gb"),
        ("any", {"peak_mib": 4000, "rate_s": 20, "peak_is_exact": True, **WATCHED}, "2g.10gb"),
        ("any", {"peak_mib": 30_000}, "7g.40gb"),
        ("10gb", {"peak_mib": 100, "rate_s": 20, **WATCHED}, "2g.10gb"),
        ("4", {}, "4g.20gb"),
        ("2g.10gb", {}, "2g.10gb"),
    ],
)
def test_the_floor_drops_only_if_failed_allocations_are_seen_and_never_below_the_request(scene, ask, report, smallest):
    scene.add("1", WHOLE, ask)
    scene.says("1", Phase.RUNNING, **report)
    scene.tick()
    assert next(it.name for it in A100.profiles if scene.seen["1"].floor.admits(A100, it)) == smallest


@pytest.mark.parametrize(("first", "expected"), [(WHOLE, "7g.40gb"), (None, "3g.20gb")])
def test_a_job_that_runs_out_after_a_shrink_returns_to_the_memory_that_it_had(scene, first, expected):
    small = Place("n", 0, "1g.5gb", 0)
    for place in filter(None, (first, small)):
        scene.add("1", place)
        scene.says("1", Phase.RUNNING, peak_mib=1000, rate=5.0, rate_s=1000, **WATCHED)
        scene.tick()
    assert scene.seen["1"].floor.smallest(A100).name == "1g.5gb"
    scene.says("1", Phase.OUT_OF_MEMORY, pinned_because="train.py changed", may_restart=True)
    assert scene.tick() == ["go 1"]
    assert scene.seen["1"].floor.smallest(A100).name == expected


def test_the_policy_is_not_shown_jobs_that_are_far_behind_others_like_them(scene):
    for number in range(1, 301):
        scene.add(str(number), priority=5)
    scene.add("301", priority=6)
    scene.add("302", priority=5, ask="1")
    scene.add("303", priority=5, uid=7)
    scene.tick()
    assert scene.seen.keys() == {*map(str, range(1, 209)), "301", "302", "303"}  # 200 more than the 8 free slots
