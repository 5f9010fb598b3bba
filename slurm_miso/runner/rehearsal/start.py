"""Runs one start of the program under the real wrapper, in a process of its own, as Slurm does after a requeue."""

import signal
from collections.abc import Mapping

from slurm_miso.errors import MisoError
from slurm_miso.runner.isolation import Workspace, run_isolated
from slurm_miso.runner.rehearsal.director import Director, StartPlan, StartResult
from slurm_miso.runner.spec import Spec
from slurm_miso.runner.supervisor import PASSED_ON

_OUR_PREFIX = "slurm-miso: "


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
    if result.has_failed and plan.resumes and (cause := _why_we_stopped_it(outcome.errors)):
        result.problem = f"it saved, but was stopped when it resumed: {cause}"
    return result


def _why_we_stopped_it(errors: str) -> str:
    """Our last message, unless the program went on and failed by itself."""
    _, found, message = f"\n{errors}".rpartition(f"\n{_OUR_PREFIX}")
    cause, _, later = message.partition("\n")
    is_last = "Traceback (most recent call last)" not in later
    return cause if found and is_last and not cause.startswith(("resumed", "warning")) else ""
