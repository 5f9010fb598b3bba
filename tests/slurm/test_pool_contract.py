"""What we assume of Slurm when we list whole-GPU jobs, and submit, edit and end a lease."""

from contextlib import suppress
from dataclasses import replace

import pytest

from slurm_miso.errors import MisoError
from slurm_miso.model.actions import CancelLease, EditLease, ReturnLease, SubmitLease
from slurm_miso.model.pool_listing import LeaseScope, LeaseStage
from slurm_miso.slurm.commands import SlurmCommands
from tests.helpers import wait_for

pytestmark = pytest.mark.slurm


def test_leases_and_whole_gpu_jobs_are_read_as_they_were_asked_for(start_cluster):
    cluster = start_cluster(pool=True, nodes=2, gpus=2, daemon=False)
    config, slurm = cluster.layout.config(), SlurmCommands(cluster.environment)

    def listed():
        return SlurmCommands(cluster.environment).pool(config)

    running = cluster.occupy("a", "--nodes=2", "--time=30", gres="gpu:2")
    wait_for(lambda: cluster.has_begun("a"))
    spellings = {
        ("--gres=gpu",): (1, 1),
        ("--gpus=2",): (2, 1),
        ("--gpus=4", "--nodes=2"): (2, 2),
        ("--gpus-per-node=2", "--nodes=2"): (2, 2),
        ("--gpus-per-task=1", "--ntasks=2", "--nodes=1"): (2, 1),
    }
    expected = {cluster.submit("true", *options, gres=None): shape for options, shape in spellings.items()}
    cluster.submit("true", "--hold", gres="gpu:1")
    cluster.submit("true", f"--dependency=afterok:{running}", gres="gpu:1")
    cluster.submit("true", "--job-name=slurm-miso-lease", gres="mig")
    scope = LeaseScope(("main",), ("n1",))
    slurm.change_lease(SubmitLease(scope, "", 77, 3600, 600), config)

    (lease,) = listed().leases
    assert (lease.stage, lease.scope, lease.priority, lease.limit_s) == (LeaseStage.WAITING, scope.digest, 77, 3600)
    assert not lease.is_deferred and not lease.is_blocked
    assert {it.id: (it.gpus_per_node, it.node_count) for it in listed().gpu_jobs} == expected | {running: (2, 2)}
    node = slurm.cluster().nodes["n1"]
    assert (node.gpus, node.used_gpus) == (2, 2)

    slurm.change_lease(EditLease(lease.id, "", None, 9000, 8000), config)
    slurm.change_lease(EditLease(lease.id, "", 78, 300, 120), config)
    assert replace(listed().leases[0], reason="", start_s=None) == replace(
        lease, priority=78, limit_s=300, reason="", start_s=None
    )
    cluster.run("scancel", running, *expected)
    wait_for(lambda: listed().leases[0].stage is LeaseStage.RUNNING)
    slurm.change_lease(CancelLease(lease.id, "", only_if_waiting=True), config)
    slurm.change_lease(EditLease(lease.id, "", limit_s=60), config)  # which is below its TimeMin
    assert listed().leases[0].limit_s == 60
    slurm.change_lease(EditLease(lease.id, "", limit_s=7200), config)
    (lease,) = listed().leases
    assert (lease.stage, lease.node, lease.until_s - lease.start_s) == (LeaseStage.RUNNING, "n2", 7200)

    def has_been_returned():
        with suppress(MisoError):
            slurm.change_lease(ReturnLease(lease.id, ""), config)
        return not listed().leases

    wait_for(has_been_returned)
