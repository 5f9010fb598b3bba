"""Limits on gres/gpu, as the policy is shown them."""

from dataclasses import replace

import pytest

from slurm_miso.model.cluster import GpuQuota
from tests.unit.daemon.control.scene import LEFT, Scene

NAME = "gres/gpu of QOS normal"


def scene_with(quota):
    scene = Scene()
    scene.cluster_facts = {"gpu_quotas": {NAME: quota}}
    scene.add("1", LEFT, compute=4, gpu_quotas=() if quota.sliced else (NAME,))
    scene.add("2", ask="1", gpu_quotas=(NAME,))
    return scene


@pytest.mark.parametrize(
    ("quota", "left"),
    [(GpuQuota(1), 3), (GpuQuota(4, {"9": 2}), 10), (GpuQuota(1, sliced=("1",)), 3)],
    ids=["a slice is a fraction", "whole GPUs count too", "so does a job that the limit does not bind"],
)
def test_what_is_left(quota, left):
    scene = scene_with(quota)
    scene.tick()
    assert (scene.snapshot.quotas, scene.seen["2"].quotas) == ({NAME: left}, (NAME,))


@pytest.mark.parametrize("quota", [GpuQuota(0), GpuQuota(2, {"9": 2})])
def test_a_job_with_no_gpu_left_is_not_planned_unless_the_site_exempts_slices(quota):
    scene = scene_with(quota)
    scene.tick()
    assert "2" not in scene.seen
    scene.config = replace(scene.config, gpu_limits_cover_slices=False)
    scene.tick()
    assert scene.seen["2"].quotas == ()
