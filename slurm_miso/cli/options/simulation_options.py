"""The options that describe a simulated cluster, for `simulate` and `compare`."""

import re
from pathlib import Path
from typing import Any, get_args

import click
from rich.console import Console
from rich.progress import Progress

from slurm_miso import catalogue
from slurm_miso.cli.options import Number, option_group, together
from slurm_miso.errors import MisoError
from slurm_miso.model.plan import QueueOrder, Rules
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.traces.profiles import miso_curves, read_profiles

FILE = click.Path(dir_okay=False, path_type=Path)
_SECONDS, _POSITIVE_SECONDS = Number(0, 1e9), Number(1e-3, 1e9)


def _seconds(flag: str, default: float, text: str, kind: Number = _SECONDS) -> Any:
    name = f"{flag.removeprefix('--').replace('-', '_')}_s"
    return click.option(flag, name, type=kind, default=default, show_default=True, metavar="S", help=text)


def _fraction(flag: str, name: str, text: str) -> Any:
    return click.option(flag, name, type=Number(0, 1), default=0.0, metavar="SHARE", help=text)


CLUSTER_GROUP, JOBS_GROUP = "The simulated cluster", "The simulated jobs"
setup_options = together(
    option_group(
        CLUSTER_GROUP,
        click.option("--gpus", type=click.IntRange(1, 10_000), required=True, metavar="N", help="The number of GPUs."),
        click.option("--gpu-model", default=catalogue.DEFAULT_MODEL, show_default=True, help="The model of the GPUs."),
    ),
    option_group(
        JOBS_GROUP,
        click.option(
            "--profiles",
            type=FILE,
            help="A CSV file of each workload's step time on each slice size.  [default: MISO's measurements]",
        ),
        _seconds("--restart-cost", 30.0, "The seconds that a job loses at each restart."),
        _seconds("--first-start", 0.0, "The seconds that a job loses at its first start."),
        _fraction("--pinned", "pinned_share", "The fraction of jobs that cannot save, and so are never resized."),
        _fraction("--urgent", "urgent_share", "The fraction of jobs that are interactive."),
        click.option("--totals/--no-totals", default=True, help="Whether jobs report their total number of batches."),
        click.option(
            "--seed",
            type=click.IntRange(0),
            default=0,
            metavar="N",
            help="The random seed, for noise and for choosing the pinned jobs.",
        ),
    ),
    option_group(
        "MIG policies",
        _seconds("--measure", 10.0, "The seconds of work after which a job's speed on a size is known."),
        _seconds(
            "--horizon",
            Rules().horizon_s,
            "A resize must repay its restart cost within this many seconds.",
            _POSITIVE_SECONDS,
        ),
        _seconds(
            "--max-wait",
            Rules().max_wait_s,
            "Reserve a slice for a job that has waited this many seconds.",
            _POSITIVE_SECONDS,
        ),
        click.option(
            "--max-restarts",
            type=click.IntRange(0),
            default=Rules().max_restarts,
            show_default=True,
            metavar="N",
            help="Stop resizing a job after this many restarts.",
        ),
        click.option(
            "--max-load",
            type=Number(0, 1000),
            default=0.0,
            metavar="F",
            help="Hold new jobs back while the started jobs need more than F times the GPUs. 0 means no limit.",
        ),
        _fraction(
            "--default-memory",
            "default_memory_share",
            "Under adaptive and miso, give each pinned job at least this fraction of a GPU's memory, "
            "as if it had requested no size. A real site's default is 0.5.",
        ),
        click.option("--layout", metavar="3,2,2", help="The slice sizes into which the static policies cut each GPU."),
        click.option(
            "--prediction-noise",
            is_flag=True,
            help="Add the error that MISO's paper reports to the miso policy's predictions.",
        ),
    ),
    option_group(
        "The adaptive policy",
        click.option(
            "--order",
            type=click.Choice(get_args(QueueOrder)),
            default=Rules().order,
            show_default=True,
            help="The order in which waiting jobs are served.",
        ),
        click.option(
            "--pinned-may-grow/--no-pinned-may-grow",
            default=None,
            help="Whether a pinned job may start on a larger slice than it needs, when there is room.  [default: yes]",
        ),
        click.option(
            "--keep",
            metavar="3,1",
            help="Keep slices of these sizes for interactive jobs, and lend them out while they are unused.",
        ),
        click.option(
            "--history", is_flag=True, help="Let a job use what was learned from earlier jobs of the same workload."
        ),
        click.option(
            "--prior",
            type=FILE,
            help="More profiles from which to predict a new job's speed. A job's own profile is left out.",
        ),
        _fraction("--rate-noise", "rate_noise", "The relative noise to add to each measured speed."),
    ),
)


def setup_from(
    gpu_model: str, profiles: Path | None, layout: str | None, prior: Path | None, keep: str | None, **rest: Any
) -> Setup:
    model = catalogue.gpu_model(gpu_model)
    names = "horizon_s", "max_wait_s", "max_restarts", "pinned_may_grow", "order", "max_load"
    keys = {key: value for key in names if (value := rest.pop(key)) is not None}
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
