import os
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from slurm_miso.cli.operator import effective_config
from slurm_miso.cli.options import GroupedCommand, Number, config_option, echo_json, json_option
from slurm_miso.cli.options.isolation_options import isolation_options
from slurm_miso.cli.options.program_options import PASS_THROUGH, program_options, spec_from
from slurm_miso.config import load_config
from slurm_miso.errors import MisoError
from slurm_miso.extras import require_plots
from slurm_miso.policies.registry import offered_sizes
from slurm_miso.simulator.traces.profiles import with_workload
from slurm_miso.spool.files import replace_file
from slurm_miso.wrapper.calibration.curve import MeasuredCurve, as_cells
from slurm_miso.wrapper.calibration.trial import try_here
from slurm_miso.wrapper.calibration.trials import Calibrator
from slurm_miso.wrapper.program.spec import Spec

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command("calibrate", cls=GroupedCommand, context_settings=PASS_THROUGH)
@config_option
@click.option("--name", help="The workload's name in the profiles.  [default: the script's name]")
@click.option(
    "--out",
    type=_FILE,
    default="profiles.csv",
    show_default=True,
    help="The CSV file in which the workload's row is added or replaced.",
)
@click.option("--plot", type=_FILE, help="Also plot the speed curve to this .png, .pdf or .svg file.")
@click.option(
    "--seconds", type=Number(0.1, 1e6), help="How long to measure on each size.  [default: the site's measure_s]"
)
@click.option(
    "--timeout",
    "limit_s",
    type=Number(0.1, 1e6),
    default=600.0,
    show_default=True,
    help="The seconds that the program may take to start.",
)
@click.option("--gpu-model", help="The GPU model, or part of its name.  [default: the cluster's most common]")
@click.option(
    "--slurm",
    "slurm_options",
    multiple=True,
    metavar="OPTION",
    help="An option to pass to srun, such as --slurm=--mem=32G.",
)
@isolation_options
@click.option("--here", is_flag=True, hidden=True)
@json_option
@program_options
def command(
    config_path: Path,
    name: str | None,
    out: Path,
    plot: Path | None,
    seconds: float | None,
    limit_s: float,
    gpu_model: str | None,
    slurm_options: tuple[str, ...],
    isolate: tuple[Path, ...],
    copy: bool,
    here: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure a program's speed on each slice size.

    Runs PROGRAM briefly on each size, prints its speed curve and the recommended size, and adds the curve to
    profiles.csv. Whatever PROGRAM writes is discarded.
    """
    spec = spec_from(**options)
    if plot:
        require_plots()
    if here and seconds:
        _print_trial(spec, seconds, limit_s, isolate, copy)
        return
    config, name = effective_config(load_config(config_path)), (name or _name_of(spec)).strip()
    calibrator = Calibrator.of(config, gpu_model)
    if any(profile.compute not in offered_sizes(config, calibrator.model) for profile in calibrator.model.profiles):
        raise MisoError(f"calibrate needs every size of slice, and the policy {config.policy} cuts only some.")
    _check_outputs(calibrator, name, out, plot)
    flags = [f"--seconds={seconds or config.measure_s}", f"--timeout={limit_s}"]
    flags += [f"--progress={spec.progress.pattern}"] if spec.progress else []
    flags += [f"--isolate={directory.absolute()}" for directory in isolate]
    flags += ["--copy"] if copy else []
    on_the_node = [sys.executable, "-P", "-m", "slurm_miso", "calibrate", "--here", *flags, "--", *spec.command]
    trials = {}
    for profile in reversed(calibrator.model.profiles):
        click.echo(f"slurm-miso: trying {profile.name} as soon as such a slice is free", err=True)
        trial = calibrator.run(profile, on_the_node, slurm_options)
        if not trial.step_s:
            break
        trials[profile.name] = trial
    if not trials:
        raise MisoError(f"the program ran out of GPU memory even on {calibrator.model.whole.name}.")
    measured = MeasuredCurve(calibrator.model, trials)
    if as_json:
        echo_json({"workload": name, "recommended": measured.recommended(), "trials": list(trials.values())})
    else:
        click.echo("\n".join(measured.lines()))
    replace_file(out.resolve(), with_workload(out, name, as_cells(calibrator.model, trials)).encode())
    click.echo(f"slurm-miso: wrote the workload {name} to {out}", err=True)
    if plot:
        measured.plot(plot, name)


def _print_trial(spec: Spec, seconds: float, limit_s: float, isolate: tuple[Path, ...], copy: bool) -> None:
    own_output = os.dup(1)
    os.dup2(2, 1)  # the program's output
    trial = try_here(spec, seconds, limit_s, isolate, copy=copy)
    os.write(own_output, b"\n" + msgspec.json.encode(trial) + b"\n")


def _name_of(spec: Spec) -> str:
    return Path(next((word for word in spec.command[1:] if word.endswith((".py", ".sh"))), spec.command[0])).stem


def _check_outputs(calibrator: Calibrator, name: str, out: Path, plot: Path | None) -> None:
    """Before any GPU time is spent."""
    if not name[:1].isalnum():
        raise MisoError(f"the name {name!r} must begin with a letter or a digit. Give another with --name.")
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise MisoError(f"--plot {plot}: the name must end in .png, .pdf or .svg.")
    for path in filter(None, (out, plot)):
        if not os.access(path.resolve().parent, os.W_OK) or (path.exists() and not path.is_file()):
            raise MisoError(f"cannot write the file {path}.")
    with_workload(out, name, as_cells(calibrator.model, {}))
