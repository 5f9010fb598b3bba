"""The options that describe a simulated cluster, for `simulate` and `compare`."""

import re
from pathlib import Path
from typing import Any, get_args

import click
from rich.console import Console
from rich.progress import Progress

from slurm_miso import catalogue
from slurm_miso.cli.options import Number, together
from slurm_miso.errors import MisoError
from slurm_miso.model.plan import QueueOrder, Rules
from slurm_miso.simulator.experiment import Setup
from slurm_miso.traces.profiles import miso_curves, read_profiles

FILE = click.Path(dir_okay=False, path_type=Path)
_SECONDS, _POSITIVE_SECONDS = Number(0, 1e9), Number(1e-3, 1e9)


def _seconds(flag: str, default: float, text: str, kind: Number = _SECONDS) -> Any:
    name = f"{flag.removeprefix('--').replace('-', '_')}_s"
    return click.option(flag, name, type=kind, default=default, show_default=True, metavar="S", help=text)


setup_options = together(
    click.option("--gpus", type=click.IntRange(1, 10_000), required=True, metavar="N", help="How many GPUs."),
    click.option("--gpu-model", default=catalogue.DEFAULT_MODEL, show_default=True),
    click.option("--profiles", type=FILE, help="Each workload's step times.  [default: MISO's measurements]"),
    _seconds("--restart-cost", 30.0, "What every start but the first costs."),
    _seconds("--first-start", 0.0, "What the first start costs."),
    _seconds("--measure", 10.0, "The work after which a job's rate on a size is known."),
    _seconds("--horizon", Rules().horizon_s, "The time in which a restart must pay.", _POSITIVE_SECONDS),
    _seconds("--max-wait", Rules().max_wait_s, "The wait after which room is reserved.", _POSITIVE_SECONDS),
    click.option(
        "--max-restarts", type=click.IntRange(0), default=Rules().max_restarts, show_default=True, metavar="N"
    ),
    click.option("--layout", metavar="3,2,2", help="How the static policies cut each GPU."),
    click.option(
        "--pinned", "pinned_share", type=Number(0, 1), default=0.0, metavar="SHARE", help="Jobs that cannot save."
    ),
    click.option("--pinned-may-grow", is_flag=True, help="A pinned job may start on more than its smallest slice."),
    click.option(
        "--default-memory",
        "default_memory_share",
        type=Number(0, 1),
        default=0.0,
        metavar="SHARE",
        help="Of a GPU: pinned jobs' floor under adaptive and miso, as if they had stated no size. A site's is 0.5.",
    ),
    click.option("--history", is_flag=True, help="Jobs of one workload count as one user's like jobs."),
    click.option("--prior", type=FILE, help="Profiles that join adaptive's prior, each job's own left out."),
    click.option("--order", type=click.Choice(get_args(QueueOrder)), default=Rules().order, show_default=True),
    click.option("--max-load", type=Number(0, 1000), default=0.0, metavar="F", help="Hold new jobs above this load."),
    click.option("--urgent", "urgent_share", type=Number(0, 1), default=0.0, metavar="SHARE", help="Interactive jobs."),
    click.option("--keep", metavar="3,1", help="Slices that adaptive keeps for them, and lends meanwhile."),
    click.option("--totals/--no-totals", default=True, help="Whether jobs say how many batches they have."),
    click.option(
        "--rate-noise", type=Number(0, 1), default=0.0, metavar="SHARE", help="On each rate that adaptive sees."
    ),
    click.option("--prediction-noise", is_flag=True, help="Give miso's predictor the error of its paper."),
    click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="For the noise and the pinned jobs."),
)


def setup_from(
    gpu_model: str, profiles: Path | None, layout: str | None, prior: Path | None, keep: str | None, **rest: Any
) -> Setup:
    model = catalogue.gpu_model(gpu_model)
    names = "horizon_s", "max_wait_s", "max_restarts", "pinned_may_grow", "order", "max_load"
    keys = {key: rest.pop(key) for key in names}
    rules = Rules(static_layout=_sizes("--layout", layout), kept_sizes=_sizes("--keep", keep), **keys)
    curves = read_profiles(profiles, model) if profiles else miso_curves()
    return Setup(model, curves=curves, rules=rules, prior=read_profiles(prior, model) if prior else {}, **rest)


def _sizes(flag: str, typed: str | None) -> tuple[int, ...]:
    if typed is not None and not re.fullmatch(r"\s*[1-8]g?(\s*[,+]\s*[1-8]g?)*\s*", typed):
        raise MisoError(f"{flag} {typed!r}: expected compute sizes, as in 4,2,1.")
    return tuple(map(int, re.findall(r"\d", typed or "")))


def progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)
