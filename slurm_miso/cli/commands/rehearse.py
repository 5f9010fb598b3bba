import os
import sys
from typing import Any

import click

from slurm_miso.cli.options import Number, echo_json, json_option
from slurm_miso.cli.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.runner.rehearsal import as_lines, rehearse


@click.command("rehearse", context_settings=PASS_THROUGH)
@click.option(
    "--after",
    "work_s",
    type=Number(0, 1e6),
    default=1.0,
    show_default=True,
    metavar="S",
    help="How long it works before it is interrupted.",
)
@click.option(
    "--timeout",
    "limit_s",
    type=Number(0.1, 1e6),
    default=120.0,
    show_default=True,
    metavar="S",
    help="How long it may take to start, or to save.",
)
@json_option
@program_options
def command(work_s: float, limit_s: float, as_json: bool, **options: Any) -> None:
    """Interrupt PROGRAM as a resize would, restart it, and say whether it lost anything. Needs no cluster."""
    spec, own_output = spec_from(**options), os.dup(1)
    if as_json:
        os.dup2(2, 1)  # the program's output
    findings = rehearse(spec, work_s=work_s, limit_s=limit_s + work_s)
    os.dup2(own_output, 1)
    if as_json:
        echo_json(findings)
    else:
        click.echo("\n".join(as_lines(findings)))
    sys.exit(bool(findings.problem))
