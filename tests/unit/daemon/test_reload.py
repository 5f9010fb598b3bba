"""`slurm-miso reload` fails only if the reload itself has failed."""

import pytest

from slurm_miso.cli.operator import Operator
from slurm_miso.config import Config
from slurm_miso.errors import MisoError
from slurm_miso.model.daemon_status import DaemonStatus
from slurm_miso.spool.layout import Spool


def reload_answered_with(spool, notices, reload_error):
    Spool(spool).write_daemon_status(DaemonStatus(0.0, "adaptive", {}, notices, 1, reload_error))
    Operator(Config(str(spool))).reload()


def test_another_warning_does_not_fail_a_reload(tmp_path):
    reload_answered_with(tmp_path, ("the plan was refused",), "")
    assert Spool(tmp_path).read_controls().reloads == 1


def test_a_failed_reload_reports_only_its_own_cause(tmp_path):
    with pytest.raises(MisoError, match=r"^bad key$"):
        reload_answered_with(tmp_path, ("bad key", "the plan was refused"), "bad key")
