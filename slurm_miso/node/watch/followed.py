"""What the watcher knows of one job, from its first step on the node until its record is written."""

from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurm_miso.model.job_kind import JobKind
from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.model.watched import RunEnd, WatchedRun
from slurm_miso.node.watch.devices import Device
from slurm_miso.node.watch.jobs import LocalJob
from slurm_miso.node.watch.tally import Tally

RETRY_S = 5
_LONGEST_RETRY_S = 300


@dataclass
class Followed:
    raw_id: str
    began_s: float
    was_running: bool  # when the watcher started
    job: LocalJob | None = None
    variables: dict[str, str] = field(default_factory=dict)  # from the prolog, for a job with a slice
    device: Device | None = None
    tally: Tally | None = None
    is_ignored: bool = False
    retry_s: float = 0.0
    kind: JobKind = field(default_factory=JobKind)
    starts_a_notebook: bool = False
    script_test: Future[ScriptVerdict | None] | None = None
    script_retry_s: float = 0.0

    def next_try_s(self, now_s: float) -> float:
        return now_s + min(max(RETRY_S, now_s - self.began_s), _LONGEST_RETRY_S)

    def record(self, now_s: float, end: RunEnd, step_named_a_gpu: bool | None) -> WatchedRun | None:
        if not self.tally:
            return None
        run = self.tally.record(now_s, end)
        run = replace(run, job_kind=self.kind, is_notebook=run.is_notebook or self.starts_a_notebook)
        # The `srun` of an interactive job runs on another machine.
        if run.is_batch and not run.needs_whole_gpu and step_named_a_gpu is not False:
            run = replace(run, needs_whole_gpu="a step that names a GPU" if step_named_a_gpu else None)
        return with_verdict(run, self.script_test)


def with_verdict(run: WatchedRun, script_test: Future[ScriptVerdict | None] | None) -> WatchedRun:
    return replace(run, script=script_test.result()) if script_test and script_test.done() else run
