"""The two kinds of run that a rehearsal compares. Each begins from the user's files as they are."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_miso.wrapper.isolation import Workspace, files_under
from slurm_miso.wrapper.link import say
from slurm_miso.wrapper.program.spec import Spec
from slurm_miso.wrapper.rehearsal.director import StartPlan, StartResult
from slurm_miso.wrapper.rehearsal.environment import job_environment
from slurm_miso.wrapper.rehearsal.outputs import CHECKPOINT_DIR, RunOutputs, read_outputs
from slurm_miso.wrapper.rehearsal.start import start_once


@dataclass(frozen=True)
class RehearsedRun:
    starts: list[StartResult]
    outputs: RunOutputs

    @property
    def last(self) -> StartResult:
        return self.starts[-1]


class RunMaker:
    def __init__(self, spec: Spec, workspace: Workspace) -> None:
        self.quiet = False  # whether the program's output is hidden
        self.starts: list[StartResult] = []
        self._spec, self._workspace = spec, workspace
        self._checkpoints, self._digest = workspace.private / "checkpoints", workspace.private / "state"
        self._input_position: int | None = None
        with suppress(OSError):
            self._input_position = os.lseek(0, 0, os.SEEK_CUR)

    def undisturbed(self, plan: StartPlan) -> RehearsedRun:
        self._reset()
        return self._finished([self._start(plan)], set())

    def interrupted(self, first_plan: StartPlan, resumed_plan: StartPlan) -> RehearsedRun:
        self._reset()
        first = self._start(first_plan)
        if not first.problem and not first.saved:
            first.problem = "it finished before it could be interrupted. Give it more steps, or lower --after."
        if first.problem:
            return RehearsedRun([first], RunOutputs())
        at_save = self._modification_times()
        if not self.quiet:
            say("rehearsal: the program has saved; starting it again")
        plan = replace(resumed_plan, resumes=first)
        if plan.save_at is not None and plan.expects_count_from_zero:
            plan = replace(plan, save_at=plan.save_at - first.batches)
        resumed = self._start(plan)
        if resumed.counts_from_zero and plan.save_at is not None and not plan.expects_count_from_zero:
            return self.interrupted(first_plan, replace(resumed_plan, expects_count_from_zero=True))
        untouched = at_save.items() & self._modification_times().items()
        return self._finished([first, resumed], {name for name, at_ns in untouched if at_ns >= first.saved_from_ns})

    def _reset(self) -> None:
        self._workspace.reset()
        self._checkpoints.mkdir()

    def _start(self, plan: StartPlan) -> StartResult:
        if self._input_position is not None:  # as `< input` in a batch script is opened again by each start
            os.lseek(0, self._input_position, os.SEEK_SET)
        environment = job_environment(
            os.environ,
            directory=self._workspace.directory,
            checkpoints=self._checkpoints,
            digest=self._digest,
            restarts=int(plan.resumes is not None),
            save_at=plan.save_at,
        )
        result = start_once(self._spec, plan, self._workspace, environment, quiet=self.quiet)
        self.starts.append(result)
        return result

    def _written(self) -> dict[str, Path | None]:
        written = self._workspace.changes()
        for path in files_under(self._checkpoints):
            below_run_id = path.relative_to(self._checkpoints).parts[1:]
            if not any(part.startswith(".") for part in below_run_id):  # those are slurm-miso's own records
                written["/".join((CHECKPOINT_DIR, *below_run_id))] = path
        return written

    def _modification_times(self) -> dict[str, int]:
        return {name: path.lstat().st_mtime_ns for name, path in self._written().items() if path}

    def _finished(self, starts: list[StartResult], left_by_save: set[str]) -> RehearsedRun:
        if starts[-1].problem:
            return RehearsedRun(starts, RunOutputs())
        output = b"\n".join(start.output for start in starts)
        return RehearsedRun(starts, read_outputs(self._written(), left_by_save, self._digest, output))
