"""The test for a script that has no wrapper: whether it can run again from the top, once its program has failed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from slurm_miso.model.script_verdict import ScriptVerdict
from slurm_miso.script import starts
from slurm_miso.script.context import Context, Start
from slurm_miso.script.host import Host
from slurm_miso.script.launchers import Launch, WrapperLine
from slurm_miso.script.problem import Problem, Unsafe, Writes
from slurm_miso.script.redirections import Streams
from slurm_miso.script.syntax import Command, Line
from slurm_miso.script.values import FAILURE, SUCCESS, Value, first_variation
from slurm_miso.script.verdict import BATCH_SCRIPT, scope_of_batch_script
from slurm_miso.script.walk import Walk, Wrapped

# These hand a task's error to a client or a server, which acts on it before the job can be run again.
_HAS_A_CLIENT = re.compile(
    r"(?<![\w.-])(submitit|dask|distributed\.cli|parsl|process_worker_pool|ray start|jupyter|ipykernel|snakemake"
    r"|celery|wandb agent|rlaunch|_toil_worker|vllm serve|ollama serve|tritonserver)(?![a-z0-9_/])"
)
# On a slice these are unset or name a UUID, or follow from a time limit or a requeue of ours.
_CHANGED_VARIABLE = re.compile(
    r"\b(CUDA_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|SLURM_(JOB_GPUS|STEP_GPUS|\w+_PER_GPU|RESTART_COUNT|JOB_END_TIME))\b"
)
_ONLY_SHOWS = re.compile(r"\s*(#.*|(echo|printf)\s[^;&|]*)")


@dataclass(frozen=True)
class Rerun:
    verdict: ScriptVerdict
    logs: tuple[str, ...]  # the files to which the script sends its program's output
    hides_failure: bool  # the script may exit with 0 although its program has failed


class _Walk(Walk):
    """Follows a script whose program ends with `status`."""

    def __init__(self, status: Value) -> None:
        super().__init__(Wrapped(status=status))
        self._status = status
        self.problems: list[Problem] = []

    def _note(self, unsafe: Unsafe) -> None:
        keeps_a_result = isinstance(unsafe, Writes) and self.findings.starts and self._status == SUCCESS
        if not keeps_a_result:
            self.problems.append(unsafe.problem)

    def _start(
        self, command: Command, launch: Launch, streams: Streams, context: Context, wrapper: WrapperLine | None = None
    ) -> Value:
        findings, line = self.findings, command.line
        if wrapper:
            self.problems.append(Problem(line, "calls `slurm-miso run`, which is for jobs that ask for a slice", ""))
        if problem := findings.problem or _problem_with_program(line, launch, streams, context):
            self.problems.append(problem)
        findings.starts.append(Start(line, problem, (), command=command))
        findings.problem = Problem(line, "starts the first of several programs, which a second run would repeat", "")
        findings.note_logs(streams, context.scope)
        if not {"--output", "--error"}.isdisjoint(launch.srun_options):
            findings.logs.append(Value())
        return self._status


def _problem_with_program(line: Line, launch: Launch, streams: Streams, context: Context) -> Problem | None:
    if client := _HAS_A_CLIENT.search(" ".join(word.text for word in launch.words)):
        return Problem(line, f"runs {client[1]}, which reports a failure before the job can be run again", "")
    if context.in_substitution:
        return Problem(line, "keeps the program's output in $(...), where a failure would go unseen", "")
    if not streams.may_be_written_again(afresh=True):
        return Problem(line, "adds the program's output to a file, which a second run would do again", "")
    return first_variation([context.condition, *streams.files]) or starts.problem_with_driver(line, launch)


def judge(text: str, arguments: Sequence[str] | None, host: Host) -> Rerun:
    """The verdict holds for other arguments and variables too: they help to find files, and rule out no branch."""
    values = None if arguments is None else [Value(argument, is_guess=True) for argument in arguments]

    def follow(walk: _Walk) -> Value:
        return walk.batch_script(text, BATCH_SCRIPT, Context(scope_of_batch_script(values, host), afresh=True))

    succeeding, failing = _Walk(SUCCESS), _Walk(FAILURE)
    follow(succeeding)
    status = follow(failing)
    hides_failure = not (status.text.isdecimal() and int(status.text) % 256)
    found = succeeding.findings
    problems = [*succeeding.problems, *failing.problems]
    if not found.starts:
        problems.append(Problem(Line(BATCH_SCRIPT, 0, ""), "starts no program that slurm-miso can find", ""))
    elif hides_failure and not all(log.is_known for log in found.logs):
        why = "starts a program whose failure would show neither in the script's exit status nor in a log"
        problems.append(Problem(found.starts[0].line, why, ""))
    sources = [(BATCH_SCRIPT, text), *((PurePosixPath(path).name, host.read(path) or "") for path in found.files)]
    verdict = ScriptVerdict(
        why_not_repeatable=f"{problems[0].line.place} {problems[0].why}" if problems else "",
        why_not_kept=next((why for name, source in sources for why in _uses_of_changed_variables(name, source)), ""),
    )
    return Rerun(verdict, tuple(dict.fromkeys(log.text for log in found.logs if log.is_known)), hides_failure)


def _uses_of_changed_variables(name: str, source: str) -> Iterator[str]:
    for number, line in enumerate(source.splitlines(), start=1):
        if (found := _CHANGED_VARIABLE.search(line)) and not _ONLY_SHOWS.fullmatch(line):
            yield f"line {number} of {name} uses {found[1]}, which would not be the same on a slice"
