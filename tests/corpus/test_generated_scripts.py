"""Whatever script the test accepts ends with the same files when it is interrupted and run again from the top.

Each script begins as a mixture of safe and unsafe lines. The lines that the test names are taken out, until it passes.
"""

import os
import random
import shlex
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from slurm_miso.model.messages import Phase, Verb
from slurm_miso.script.host import Host
from slurm_miso.spool.lock import locked
from slurm_miso.wrapper.script.preview import problems_of
from tests.corpus.batch_scripts import TOOLS, make_project, make_tools, results_in
from tests.helpers import MISO, wait_for
from tests.stage import Stage

VALUES = [
    *("7", "$SLURM_ARRAY_TASK_ID", "$a-$b.x", "${c:-none}", "$(echo $b | tr 0-9 a-j)", "${list[1]}", "${#a}"),
    *("$RANDOM", "$$", "$(date +%N)", "$SLURM_RESTART_COUNT", "$(ls | wc -l)", "x$((RANDOM * 2))", "$a-$RANDOM.x"),
    *("$(cat rows 2> /dev/null | wc -l)", "$(echo r*)", "${unset:-$BASHPID}", "`date +%N`"),
]
COMMANDS = [
    *("a={}", "b={}", "c={}", "list=(1 {})", "list+=({})", "export SEED={}", "read a <<< {}", "set -- {}"),
    *('mkdir -p "folder{}"', "echo {}", "module load cuda", ". ./settings.env", "export LR"),
    *("rm -f rows", "echo header > rows", "echo {} >> notes", ": > rows", "date | tee -a notes", "exec >> rows"),
    *("cp rows copy", "trap 'rm -f rows' EXIT", "echo $(echo x >> notes)", "sed -i 1d rows", "exit 0"),
    "slurm-miso once -- sh -c 'echo x >> notes'",
    "b=$(slurm-miso once -- sh -c 'echo x >> counter; wc -l < counter')",
]
SURROUNDINGS = [
    *["{}"] * 6,
    *("true && {}", "[ -e rows ] && {}", "[ -e rows ] || {}", '[ "$SLURM_RESTART_COUNT" = 1 ] && {}', "( {} )"),
    *("for i in 1 2; do {}; done", "f() {{ {}; }}; f", "case $a in 7) ;; *) {};; esac", "if ls rows; then {}; fi"),
    "for ((i = 0; i < 2; i++)); do {}; done",
]
PROGRAM = 'slurm-miso run -- python train.py {} "$a" $b "$c" "${{list[@]}}" "$@"'
LAST_LINES = [
    *(PROGRAM.format("rows"), f"time {PROGRAM.format('rows')} && echo well >> notes"),
    *(f"{PROGRAM.format('-')} {ending}" for ending in ("> rows", ">> rows", "| tee -a rows")),
    *(f"{PROGRAM.format('-')} | tee rows", f"[ -e rows ] || {PROGRAM.format('rows')}"),
]


def accepted_script(choices, project):
    def line():
        return choices.choice(SURROUNDINGS).format(choices.choice(COMMANDS).format(choices.choice(VALUES)))

    lines = ["#!/bin/bash", *(line() for _ in range(30)), choices.choice(LAST_LINES), "echo over >> notes"]
    while problems := problems_of("\n".join(lines), "job.sh", [], Host({}, str(project))):
        index = problems[0].line.number - 1
        if index < 0:  # it has exited before the wrapper
            lines.remove(next(line for line in lines if "exit 0" in line))
        elif "slurm-miso run" in lines[index]:
            lines[index] = choices.choice(LAST_LINES)
        else:
            del lines[index]
    return "\n".join(lines)


def results_of(script, directory, hold_at=None):
    """With `hold_at`, the job saves at that step, is ended as Slurm ends it, and runs again."""
    directory.mkdir()
    project, held = make_project(directory / "project"), directory / "held"
    tools = make_tools(directory / "tools", TOOLS | {"slurm-miso": f'exec {shlex.join(MISO)} "$@"'})
    (directory / "job.sh").write_text(script)
    with closing(Stage(directory)) as stage, (directory / "log").open("ab") as log:
        path = os.pathsep.join([str(tools), str(Path(sys.executable).parent), os.defpath])

        def start(run, **variables):
            variables |= {"PATH": path, "SLURM_ARRAY_TASK_ID": "4", "SLURM_MISO_RUN": run, "SLURM_RESTART_COUNT": run}
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            environment = stage.environment | variables
            stage.process = subprocess.Popen(["bash", "../job.sh"], cwd=project, env=environment, **options)
            return stage.process

        if hold_at is not None:
            first = start("0", HOLD_AT=str(hold_at), HELD=str(held))
            wait_for(lambda: held.exists() or first.poll() is not None)
            if not held.exists():  # the script has skipped the program
                return results_in(project)
            stage.report(lambda report: report.can_save)
            stage.instruct(Verb.SAVE)
            stage.report(lambda report: report.phase is Phase.SAVED)
            stage.instruct(Verb.GO)
            stage.report(lambda report: report.phase is Phase.PARKED)
            for number in (signal.SIGCONT, signal.SIGTERM):
                with suppress(ProcessLookupError):
                    os.killpg(first.pid, number)
            first.wait()
            with locked(stage.spool.job_dir(os.getuid(), "7") / "report.lock", wait_s=60):
                pass  # the wrapper has ended too
        start("0" if hold_at is None else "1").wait()
    return results_in(project)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLURM_MISO_TEST_SCRIPTS", 8))))
def test_p13_an_accepted_script_can_run_twice(tmp_path, seed):
    choices = random.Random(seed)
    script = accepted_script(choices, make_project(tmp_path / "project"))
    print(script)
    undisturbed = results_of(script, tmp_path / "undisturbed")
    assert results_of(script, tmp_path / "resized", hold_at=choices.randrange(19)) == undisturbed


def test_the_comparison_would_catch_an_unsafe_script(tmp_path):
    script = f"rm -f rows\n{PROGRAM.format('rows')}"
    assert results_of(script, tmp_path / "resized", hold_at=5) != results_of(script, tmp_path / "undisturbed")
