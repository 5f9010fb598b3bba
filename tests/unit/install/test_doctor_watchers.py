"""`doctor` names the same silent watchers as the metric `watcher_alive`."""

import time
from types import SimpleNamespace

import pytest

from slurm_miso.install.doctor import CHECKS
from slurm_miso.model.watched import SILENT_S, NodeWatch
from slurm_miso.spool.layout import Spool
from slurm_miso.spool.watched import WatchedRuns


@pytest.mark.parametrize(
    ("only_watches", "routes", "named"),
    [(False, False, ["dead"]), (False, True, ["dead", "never"]), (True, False, ["dead", "never", "unmanaged"])],
)
def test_a_dead_watcher_is_named_at_every_site(tmp_path, only_watches, routes, named):
    spool, nodes = Spool(tmp_path), ["alive", "dead", "never", "unmanaged"]
    spool.create()
    WatchedRuns(spool).write_latest("alive", NodeWatch(time.time()))
    WatchedRuns(spool).write_latest("dead", NodeWatch(time.time() - SILENT_S - 1))
    context = SimpleNamespace(
        spool=spool,
        nodes=nodes[:3],
        gres_of=dict.fromkeys(nodes, "gpu:1"),
        config=SimpleNamespace(routes=routes),
        only_watches=only_watches,
    )
    [finding] = CHECKS["watchers"](context)
    assert [node for node in nodes if node in repr(finding)] == named
