"""Puts a running wrapper's batch script and command to the test."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.script.host import Host
from slurm_miso.script.problem import ONCE, VOUCH, Problem
from slurm_miso.script.scope import Scope
from slurm_miso.script.syntax import Line
from slurm_miso.script.values import Value
from slurm_miso.script.verdict import (
    BATCH_SCRIPT,
    Verdict,
    verdict_on_call,
    verdict_on_command,
    walk_batch_script,
)
from slurm_miso.slurm.own_job import OwnJobClient
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.script.batch_script import batch_script_of


def check(spec: Spec, earlier_calls: int, journal: Journal) -> Verdict:
    """`spec` has the --stage that the script gave. With --rerunnable, only the verdict's files count."""
    host = Host.of_this_job()
    of_script = _check_batch_script(spec, earlier_calls, host, journal)
    scope = Scope(host, Value(str(Path.cwd())), arguments=[])
    of_command = verdict_on_command([Value(word) for word in spec.command], scope, spec.signal, spec.saved_exit)
    problem = None if spec.rerunnable else of_script.problem or of_command.problem
    return Verdict(problem, of_script.files + of_command.files)


def _check_batch_script(spec: Spec, earlier_calls: int, host: Host, journal: Journal) -> Verdict:
    if "SLURM_JOB_ID" not in os.environ:
        return Verdict()  # there is no job, and so no script that a requeue could repeat
    try:
        script = batch_script_of(os.environ["SLURM_JOB_ID"])
    except MisoError as error:
        if _is_interactive():
            return Verdict(Problem(Line("the job", 0, ""), "is interactive", "submit it with sbatch"))
        return Verdict(Problem(Line(BATCH_SCRIPT, 0, str(error)), "cannot be read", VOUCH))
    findings = walk_batch_script(script.text, script.arguments, host)
    verdict = verdict_on_call(findings, spec.stage, earlier_calls, spec.command)
    if verdict.problem:
        return verdict
    for folder, line in verdict.folders:
        if not host.exists(folder):
            return Verdict(Problem(line, "would make a folder again that has since been moved", ONCE), verdict.files)
    for path, line in verdict.guarded:
        if not host.exists(path):
            why = "would end the next run, since the file that it tests is gone"
            return Verdict(Problem(line, why, "leave the file there until the job ends"), verdict.files)
    calls_before = {path: findings.files[path] for path in verdict.files}
    return Verdict(_edited_since_read(calls_before, journal.times_of_calls()), verdict.files)


def _is_interactive() -> bool:
    with suppress(MisoError):
        own = OwnJobClient().describe()
        return bool(own and not own.is_batch)
    return False


def _edited_since_read(calls_before: Mapping[str, int], times_of_calls: Sequence[int]) -> Problem | None:
    """The shell may have read a file hours ago, before an earlier stage. Only later edits are watched for."""
    for path, calls in calls_before.items():
        with suppress(OSError, IndexError):
            if Path(path).stat().st_ctime_ns > times_of_calls[calls]:
                why = "changed after the script read it, and a requeue would read the new version"
                return Problem(Line(Path(path).name, 0, path), why, "edit a copy for the next job")
    return None
