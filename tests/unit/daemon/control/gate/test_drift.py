"""The daemon's answers to a slurm.conf that has lost our lines, and its metrics of that."""

from dataclasses import replace

from slurm_miso.config import Config
from slurm_miso.daemon.control.reconcile import Decision
from slurm_miso.daemon.control.tick import TickInput
from slurm_miso.daemon.metrics import Metrics
from slurm_miso.model.cluster import Cluster, Drift
from slurm_miso.model.ledger import Ledger
from slurm_miso.model.messages import HookState, NodeReport
from slurm_miso.slurm.drift import DriftReader
from tests.unit.daemon.control.pool_scene import PoolScene
from tests.unit.daemon.control.scene import NODE, WHOLE, Scene


def test_a_held_job_is_released_only_once_it_is_behind_the_gate_again():
    scene = Scene()
    scene.add("1", gated=False)
    scene.add("2", WHOLE)
    scene.gate_until_s, scene.cluster_facts = None, {"drift": Drift(lacks_gate=True)}
    assert scene.tick() == ["hold 1"] and not scene.seen["2"].movable
    scene.edit("1", ticket=scene.update().ticket, stopped_by="JobHeldAdmin")
    assert scene.tick() == []
    scene.cluster_facts = {}
    assert scene.tick() == ["shut", "gate 1"]
    scene.edit("1", gated=True)
    assert scene.tick() == ["shut"]
    scene.gate_until_s = 10**9
    assert scene.tick() == ["release 1"] and not scene.update().ticket.held


def test_a_node_without_the_gres_lends_no_gpu():
    scene = PoolScene()
    scene.node = replace(scene.node, has_mig=False)
    scene.add("1")
    scene.want_leases("1")
    assert scene.tick() == [] and "no GRES mig on n" in scene.problems


def test_our_lines_are_found_in_an_included_file_and_missed_in_a_comment(tmp_path):
    conf = tmp_path / "slurm.conf"
    conf.write_text("GresTypes=gpu\ninclude ours.conf\n")
    (tmp_path / "ours.conf").write_text("GresTypes=gpu,mig\nLicenses=matlab:2,mig_slice:1\n")
    (tmp_path / "job_submit.lua").write_text('dofile("/etc/slurm-miso/hooks/job_submit.lua")\n')
    settings = {"SLURM_CONF": str(conf), "GresTypes": "gpu,mig", "JobSubmitPlugins": "job_submit/lua"}
    assert DriftReader().read(settings, has_licence=True) == Drift()
    conf.write_text("GresTypes=gpu\n#include ours.conf\n")
    (tmp_path / "job_submit.lua").write_text('-- dofile("/etc/slurm-miso/hooks/job_submit.lua")\n')
    assert DriftReader().read(settings, has_licence=True) == Drift(will_lack_gate=True, lacks_submit_plugin=True)


def test_the_metrics_show_a_missing_plugin_and_a_dead_watcher_on_nodes_that_are_up():
    metrics, names = Metrics(), ("well", "ill", "down")
    nodes = {name: replace(NODE, name=name, usable=name != "down") for name in names}
    reports = {
        name: NodeReport(name, 1, (), hooks=HookState.PLUGIN if name == "well" else HookState.MISSING) for name in names
    }
    metrics.watchers = {"well": 990, "ill": 100, "down": 100}
    config = Config("/spool", {name: [0] for name in names})
    metrics.note(TickInput(Cluster(1000, (), nodes), reports), Ledger(), Decision(Ledger(), (), (), {}, False), config)
    for gauge in ("slurm_miso_hooks_loaded", "slurm_miso_watcher_alive"):
        assert [metrics.registry.get_sample_value(gauge, {"node": name}) for name in names] == [1, 0, None]
    assert metrics.registry.get_sample_value("slurm_miso_gate_shut") == 0
