import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from slurm_miso import catalogue
from slurm_miso.cli.options import GroupedCommand, option_group, together
from slurm_miso.cli.options.program_options import PASS_THROUGH, command_argument
from slurm_miso.errors import MisoError
from slurm_miso.policies import require_live
from slurm_miso.sandbox import control
from slurm_miso.sandbox.emulator import MAX_GPUS
from slurm_miso.sandbox.layout import Layout, Shape
from slurm_miso.wrapper.program.spec import CannotStart

_shape_options = together(
    click.option("--nodes", type=click.IntRange(1, 32), default=1, show_default=True),
    click.option(
        "--gpus",
        type=click.IntRange(1, MAX_GPUS),
        default=1,
        show_default=True,
        help="The number of GPUs on each node.",
    ),
    click.option(
        "--gpu-model",
        default=catalogue.DEFAULT_MODEL,
        show_default=True,
        help="The GPU model. The models of a comma-separated list are assigned to the GPUs in turn.",
    ),
    click.option(
        "--accounting",
        is_flag=True,
        help="Also start slurmdbd on MariaDB, and enforce its limits. "
        "This needs the packages slurmdbd, slurm-wlm-mysql-plugin and mariadb-server.",
    ),
    click.option("--plain", is_flag=True, help="Start Slurm without slurm-miso, so that you can install it yourself."),
    click.option("--slurm", "slurm_lines", multiple=True, metavar="LINE", help="Add a line to slurm.conf."),
    option_group(
        "How slurm-miso is set up",
        click.option("--pool", is_flag=True, help="Start with every GPU in Slurm's hands, to be borrowed for slices."),
        click.option("--watch", is_flag=True, help="Measure the jobs' GPU memory and use, for `slurm-miso watched`."),
        click.option(
            "--route", is_flag=True, help="Watch, and serve requests for one GPU with slices. Use with --pool."
        ),
        click.option("--policy", help="The daemon's policy: a built-in one, or one from an installed package."),
        click.option("--no-daemon", is_flag=True, help="Do not start the daemon, so that you can run it yourself."),
        click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="Set a key of slurm-miso.toml."),
    ),
)


def _shape(gpu_model: str, policy: str | None, no_daemon: bool, settings: tuple[str, ...], **rest: Any) -> Shape:
    models = tuple(catalogue.gpu_model(name.strip()).name for name in gpu_model.split(","))
    keys = dict(map(_setting, settings)) | ({"policy": policy} if policy else {})
    if "policy" in keys:
        keys["policy"] = require_live(str(keys["policy"]))
    return Shape(models=models, daemon=not no_daemon, settings=keys, **rest)


def _setting(typed: str) -> tuple[str, object]:
    key, has_value, value = typed.partition("=")
    if not has_value:
        raise MisoError(f"--set {typed}: expected KEY=VALUE, as in max_restarts=5.")
    with suppress(tomllib.TOMLDecodeError):
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    return key.strip(), value.strip()  # not valid TOML, so a string whose quotes the shell has removed


def _announce(shape: Shape, directory: Path) -> None:
    gpus = f"{shape.nodes} x {shape.gpus} emulated {', '.join(shape.models)}"
    if shape.pool:
        gpus += " in a pool"
    click.echo(f"slurm-miso: sandbox in {directory}: real Slurm, {gpus}", err=True)


@click.group("sandbox")
def command() -> None:
    """A private, real Slurm with emulated GPUs, to try slurm-miso without a cluster.

    Its nodes are n1, n2 and so on, its logs are in $SLURM_MISO_SANDBOX/log, and its timers are about a tenth of the
    defaults. Jobs run on the CPU, at the same speed on every slice. Only a sandbox that root has started can run
    other users' jobs.
    """


@command.command(cls=GroupedCommand, context_settings=PASS_THROUGH)
@_shape_options
@command_argument
def run(program: tuple[str, ...], **options: Any) -> None:
    """Run PROGRAM with Slurm's commands pointing at a new sandbox, and remove the sandbox afterwards."""
    shape = _shape(**options)
    with control.running(shape) as layout:
        _announce(shape, layout.directory)
        try:
            child = subprocess.Popen(program, env=layout.environment())
        except OSError as error:
            raise CannotStart(f"{program[0]} cannot be run: {error.strerror}.", 127) from error
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: child.send_signal(received))
        status = child.wait()
    sys.exit(status if status >= 0 else 128 - status)


@command.command(cls=GroupedCommand)
@_shape_options
def up(**options: Any) -> None:
    """Start a sandbox that keeps running until `sandbox down`.

    To use it from this shell: eval "$(slurm-miso sandbox up)"
    """
    shape = _shape(**options)
    layout = control.up(shape)
    _announce(shape, layout.directory)
    for name, value in layout.variables().items():
        click.echo(f"export {name}={shlex.quote(value)}")


@command.command()
@click.argument("directory", envvar="SLURM_MISO_SANDBOX", type=click.Path(path_type=Path))
def restart(directory: Path) -> None:
    """Restart the sandbox's slurmctld and slurmd, after an edit of its slurm.conf. Jobs keep running."""
    control.restart_slurm(Layout(directory))


@command.command()
@click.argument("directory", required=False, envvar="SLURM_MISO_SANDBOX", type=click.Path(path_type=Path))
def down(directory: Path | None) -> None:
    """Stop a sandbox that `up` started, with its jobs, and remove its files."""
    click.echo(f"slurm-miso: removed the sandbox in {control.down(directory)}", err=True)
