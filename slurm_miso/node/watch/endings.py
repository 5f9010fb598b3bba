"""Holds a run's record until Slurm has said how it ended, and the test of its script is done."""

from collections.abc import Collection
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec.structs import replace

from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node.watch.followed import with_verdict
from slurm_miso.slurm import listings
from slurm_miso.slurm.shell import Shell, unless_forgotten

_FIELDS = ("JobID", "RestartCnt", "State")
_ENDS = {
    "COMPLETED": RunEnd.COMPLETED,
    **dict.fromkeys(("FAILED", "OUT_OF_MEMORY"), RunEnd.FAILED),  # that memory is the node's
    **dict.fromkeys(("CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "DEADLINE", "PENDING"), RunEnd.STOPPED),
}
_LONGEST_WAIT_S = 120  # a site's epilog may be slow
_TIMEOUT_S = 10


@dataclass(eq=False)
class _Ended:
    run: WatchedRun
    script_test: Future[ScriptVerdict | None] | None
    ask_s: float = 0.0


class Endings:
    def __init__(self, shell: Shell) -> None:
        self._shell = shell
        self._waiting: list[_Ended] = []

    def add(self, run: WatchedRun, script_test: Future[ScriptVerdict | None] | None) -> None:
        self._waiting.append(_Ended(run, script_test))

    def is_holding(self, raw_id: str) -> bool:
        return any(it.run.raw_id == raw_id for it in self._waiting)

    def ask_slurm(self, now_s: float) -> None:
        due = [it for it in self._waiting if it.run.end is RunEnd.UNKNOWN and now_s >= it.ask_s]
        for ended in due:
            ended.ask_s = now_s + (now_s - ended.run.ended_s)
        rows = self._read({it.run.raw_id for it in due}) if due else {}
        for ended in due:
            if row := rows.get(ended.run.raw_id):
                ended.run = replace(ended.run, end=end_of(ended.run.run, int(row["RestartCnt"]), row["State"]))

    def take_settled(self, now_s: float) -> list[WatchedRun]:
        settled = [it for it in self._waiting if _is_settled(it, now_s)]
        self._waiting = [it for it in self._waiting if it not in settled]
        return [with_verdict(it.run, it.script_test) for it in settled]

    def take_all(self) -> list[WatchedRun]:
        return self.take_settled(float("inf"))

    def _read(self, raw_ids: Collection[str]) -> dict[str, listings.Row]:
        options = "--noheader", "--all", "--states=all", f"--Format={listings.format_of(_FIELDS)}"
        listing = ""
        with unless_forgotten():
            listing = self._shell.run("squeue", *options, f"--jobs={','.join(raw_ids)}", timeout_s=_TIMEOUT_S)
        return {row["JobID"]: row for row in listings.rows_of(listing, _FIELDS)}


def end_of(run: int, restarts: int, state: str) -> RunEnd:
    """Once a job has been requeued, its state is that of a later run."""
    return RunEnd.STOPPED if restarts > run else _ENDS.get(state, RunEnd.UNKNOWN)


def _is_settled(ended: _Ended, now_s: float) -> bool:
    is_tested = not ended.script_test or ended.script_test.done()
    return (is_tested and ended.run.end is not RunEnd.UNKNOWN) or abs(now_s - ended.run.ended_s) > _LONGEST_WAIT_S
