import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from slurm_miso.cli.options import GroupedCommand, Number, echo_json, json_option
from slurm_miso.cli.options.isolation_options import isolation_options
from slurm_miso.cli.options.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.wrapper.rehearsal.findings import as_lines
from slurm_miso.wrapper.rehearsal.procedure import rehearse
from slurm_miso.wrapper.script import preview


@click.command("rehearse", cls=GroupedCommand, context_settings=PASS_THROUGH)
@click.option(
    "--after",
    "work_s",
    type=Number(0, 1e6),
    default=1.0,
    show_default=True,
    metavar="S",
    help="Interrupt the program after this many seconds of work.",
)
@click.option(
    "--timeout",
    "limit_s",
    type=Number(0.1, 1e6),
    default=120.0,
    show_default=True,
    metavar="S",
    help="The seconds that the program may take to start, or to save. "
    "A program that ends within about half of this is compared at its end.",
)
@click.option(
    "--compare-at",
    type=click.IntRange(2, 10**15),
    metavar="BATCH",
    help="Stop both runs at this batch and compare them there.",
)
@isolation_options
@json_option
@program_options
def command(
    work_s: float,
    limit_s: float,
    compare_at: int | None,
    isolate: tuple[Path, ...],
    copy: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Check that a resize would not change a program's results.

    Runs PROGRAM undisturbed, then interrupts and resumes it as a resize would, and reports what differs in its state
    and in the files that it wrote. None of your files is changed, and no cluster is needed.

    If PROGRAM is a batch script, nothing is run. The verdict says whether a requeue can safely repeat the script.
    Run it in the directory from which you submit.

    The JSON has `verdict` (ready, not ready or not proven), `problem` and `notes`. For a script it adds `pins`, each
    with `file`, `line`, `text`, `why` and `fix`. For a program it adds `differences`, `unchecked`, `compared`,
    `compared_at`, `saved`, `saved_at`, `resumed_at`, `save_s`, `startup_s`, `restart_cost_s` and `batches_per_s`.
    """
    first, *arguments = options["program"]
    if not (options["signal"] or options["progress"]) and preview.is_batch_script(first):
        _judge_batch_script(Path(first), arguments, as_json=as_json or arguments[-1:] == ["--json"])
    spec, own_output = spec_from(**options), os.dup(1)
    if as_json:
        os.dup2(2, 1)  # the program's output
    findings = rehearse(
        spec, work_s=work_s, limit_s=limit_s + work_s, compare_at=compare_at, isolate=isolate, copy=copy
    )
    os.dup2(own_output, 1)
    if as_json:
        echo_json(findings)
    else:
        click.echo("\n".join(as_lines(findings)))
    sys.exit(bool(findings.problem))


def _judge_batch_script(path: Path, arguments: list[str], *, as_json: bool) -> NoReturn:
    found = preview.preview(path, [argument for argument in arguments if argument != "--json"])
    if as_json:
        echo_json(found)
    else:
        click.echo("\n".join(preview.as_lines(found)))
    sys.exit(bool(found.problem))
