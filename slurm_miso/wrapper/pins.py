"""Why the job may not be requeued while the present `slurm-miso run` is active, as far as its script goes."""

from dataclasses import dataclass
from pathlib import Path

from slurm_miso.spool.files import read_message, write_message
from slurm_miso.wrapper.continuity.redirects import Redirects
from slurm_miso.wrapper.journal import Journal
from slurm_miso.wrapper.log import say
from slurm_miso.wrapper.program.spec import Spec


@dataclass(frozen=True)
class ScriptTest:
    failed_because: str
    files: list[str]  # the scripts that the next run would read again


def put_script_to_the_test(spec: Spec, earlier_calls: int, journal: Journal, record: Path) -> ScriptTest:
    """A line that has passed is not tested again, so a job that has been moved is never stranded by the test."""
    if passed := read_message(record, ScriptTest, max_bytes=1 << 22):
        return passed
    from slurm_miso.wrapper.script.check import check  # imported late, because every restart waits for imports

    try:
        verdict = check(spec, earlier_calls, journal)
    except Exception as error:  # whatever a script holds, its program must still run
        say(f"cannot test the script: {error!r}")
        return ScriptTest("" if spec.rerunnable else "its script could not be tested", [])
    has_been_moved = not earlier_calls and any(stint.stage == spec.stage for stint in journal.stints())
    if verdict.problem and not has_been_moved:
        if verdict.problem.line.text:
            say(verdict.problem.quotation)
        return ScriptTest(verdict.problem.reason, list(verdict.files))
    passed = ScriptTest("", list(verdict.files))
    write_message(record, passed, mode=0o600)
    return passed


@dataclass(frozen=True)
class Pins:
    journal: Journal
    redirects: Redirects
    of_script: str = ""  # holds for this line only: once its stage has finished, its own inputs no longer matter

    def reason(self) -> str:
        return self.of_script or self.journal.pinned_because() or self.redirects.pinned_because()
