"""What must hold of the line of `slurm-miso run` or `once` itself, and of the program's line in a wrapped script."""

import re

from slurm_miso.script.context import Context
from slurm_miso.script.launchers import Launch, WrapperLine
from slurm_miso.script.problem import APPEND, VOUCH, Problem, Unsafe
from slurm_miso.script.redirections import Streams
from slurm_miso.script.scope import Scope, on_local_disk
from slurm_miso.script.syntax import Line
from slurm_miso.script.values import Value, first_variation, require_same

# These do their work in rounds of their own, or by the clock, and would begin afresh.
_DRIVERS = ("make", "gmake", "snakemake", "nextflow", "parallel", "xargs", "timeout")


def problem_with_srun(launch: Launch, line: Line, scope: Scope, *, may_have_several_tasks: bool) -> Problem | None:
    if "srun" not in launch.launchers:
        return None
    options = launch.srun_options

    def setting(option: str, variable: str) -> str:
        return options.get(option, scope.items(variable, line)[0] if scope.is_set(variable) else Value("")).text

    counts = setting("--ntasks", "SLURM_NTASKS") or setting("--ntasks-per-node", "SLURM_NTASKS_PER_NODE")
    if counts not in ("", "1") and not may_have_several_tasks:
        fix = "use `srun --ntasks=1`, if one task does all the work"
        return Problem(line, "starts several tasks, which would not save together", fix)
    has_files = not {"--output", "--error"}.isdisjoint(options)
    has_slice = scope.is_set("SLURM_MISO_SPOOL")  # then cli_filter.lua makes a resumed step append
    appends = setting("--open-mode", "SLURM_OPEN_MODE").startswith("a") or (has_slice and "--open-mode" not in options)
    if has_files and not appends:
        return Problem(line, "gives srun a file that the next run would empty", "add --open-mode=append to srun")
    return None


def problem_with_line(
    line: Line, launch: Launch, streams: Streams, context: Context, wrapper: WrapperLine | None
) -> Problem | None:
    """These do harm even if the program has finished, and is skipped."""
    if variation := first_variation([context.condition, *streams.files, *([wrapper.stage] if wrapper else [])]):
        return variation
    if context.in_substitution:
        why = "keeps the program's output in $(...), which a requeue would lose"
        return Problem(line, why, "write it to a file, and read that on a later line")
    is_restored = wrapper and "srun" not in launch.launchers and streams.moved <= {"1", "2"}
    if streams.truncated and not is_restored:
        return Problem(line, "redirects the program's output to a file that the next run would empty", APPEND)
    return None if wrapper else problem_with_driver(line, launch)


def problem_with_driver(line: Line, launch: Launch) -> Problem | None:
    if (name := launch.words[0].name) in _DRIVERS:
        why = f"runs `{name}`, which cannot go on from where a requeue stopped it"
        return Problem(line, why, f"give `slurm-miso run` the program itself, or {VOUCH}")
    return None


def problem_with_inputs(line: Line, launch: Launch, streams: Streams, context: Context) -> Problem | None:
    """Why the program may not get the same arguments, directory and variables in the next run."""
    scope = context.scope
    if streams.stdin or context.stdin or "--input" in launch.srun_options:
        why = "feeds the program's standard input, which it could not read a second time"
        return Problem(line, why, "give it the name of a file instead")
    if variation := first_variation([*launch.words, *launch.own_words, scope.directory]):
        return variation
    arguments = [word.text for word in launch.words if not re.search(r"/bin/[^/]+$", word.text)]
    if line.number and any(map(scope.host.names_node_local_path, arguments)):
        return on_local_disk(line, "a node's own disk")
    return scope.problem_with_environment()


def require_repeatable_once(line: Line, wrapper: WrapperLine, streams: Streams, context: Context) -> None:
    """`once` knows a command by its words, so they must be the same in the next run."""
    require_same(context.condition, context.scope.directory, *wrapper.program, *streams.files)
    paths = [word.text for word in (*wrapper.program[1:], *streams.files)]
    if any(map(context.scope.host.names_node_local_path, paths)):
        raise Unsafe(on_local_disk(line, "a node's own disk"))
