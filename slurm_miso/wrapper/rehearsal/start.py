"""Runs one start of the program under the real wrapper, in a process of its own, as Slurm does after a requeue."""

import signal
from collections.abc import Mapping

from slurm_miso.errors import MisoError
from slurm_miso.wrapper.isolation import Workspace, run_isolated
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.rehearsal.director import Director, StartPlan, StartResult
from slurm_miso.wrapper.supervisor import PASSED_ON


def start_once(
    spec: Spec, plan: StartPlan, workspace: Workspace, environment: Mapping[str, str], *, quiet: bool
) -> StartResult:
    """The program's output is kept, and is also passed on unless `quiet`."""

    def supervise() -> StartResult:
        signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
        return Director(spec, plan).direct()

    outcome = run_isolated(workspace, supervise, environment, quiet=quiet)
    result = outcome.result
    result.output, result.refused_write = outcome.output, outcome.refused_write
    if result.has_failed and result.refused_write:
        raise MisoError(result.refused_write)
    return result
