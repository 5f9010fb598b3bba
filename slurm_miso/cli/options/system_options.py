"""The options of the whole-GPU systems, and the choice of policies, for `simulate`, `compare` and `sweep`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import click

from slurm_miso.cli.options import Number, option_group, together
from slurm_miso.cli.options.simulation_options import CLUSTER_GROUP, FILE, JOBS_GROUP, setup_from
from slurm_miso.errors import MisoError, unknown_choice
from slurm_miso.policies import NAMES, require_known
from slurm_miso.policies.registry import installed_names
from slurm_miso.simulator.cases import Policy
from slurm_miso.simulator.experiment import Setup
from slurm_miso.simulator.published.choice import SYSTEMS, is_system, system_named
from slurm_miso.simulator.published.settings import SystemSettings
from slurm_miso.simulator.traces.clusters import ClusterSpec, cluster_of, read_cluster, read_distribution
from slurm_miso.simulator.traces.scaling import read_scalings

POLICY_HELP = f"{', '.join(NAMES)}, tiresias:NAME, blox:NAME, deepboot, or a policy from an installed package."
_OPTIONS_OF = {
    "tiresias": ("scheme", "distribution", "exact_demotion"),
    "blox": ("placement", "admission", "round_s"),
    "deepboot": ("fast_restart_s", "cold_start_s", "protect_scale"),
    "adaptive": ("order", "keep", "history", "prior", "rate_noise", "pinned_may_grow"),
    "static": ("layout",),
}


def _cluster(ctx: click.Context, _: click.Parameter, path: Path | None) -> ClusterSpec | None:
    """A cluster file stands in for --gpus."""
    if not path:
        return None
    cluster = read_cluster(path)
    ctx.default_map = {**(ctx.default_map or {}), "gpus": cluster.gpus}
    return cluster


def _window(ctx: click.Context, param: click.Parameter, typed: str | None) -> range | None:
    if typed is None:
        return None
    found = re.fullmatch(r"(\d{1,7})-(\d{1,7})", typed)
    if not found or int(found[1]) > int(found[2]):
        raise click.BadParameter("expected the first and last job's number, as in 3000-4000.", ctx, param)
    return range(int(found[1]), int(found[2]) + 1)


def _seconds(flag: str, name: str, default: float | None, text: str, least: float = 0) -> Any:
    return click.option(flag, name, type=Number(least, 1e6), default=default, show_default=True, metavar="S", help=text)


system_options = together(
    option_group(
        CLUSTER_GROUP,
        click.option(
            "--cluster",
            type=FILE,
            is_eager=True,
            callback=_cluster,
            help="A cluster file in Tiresias's format, instead of --gpus.",
        ),
        click.option(
            "--gpus-per-node",
            type=click.IntRange(1, 1024),
            default=4,
            show_default=True,
            metavar="N",
            help="The GPUs in each node, for a whole site and for Tiresias, Blox and DeepBoot.",
        ),
    ),
    option_group(
        JOBS_GROUP,
        click.option(
            "--track",
            "tracked",
            callback=_window,
            metavar="FIRST-LAST",
            help="Report results only for these jobs, which are numbered from 0.",
        ),
        click.option(
            "--speedups",
            type=FILE,
            help="A CSV file of speeds on several GPUs, with the columns application, gpus and speedup.  "
            "[default: Amdahl's law]",
        ),
    ),
    option_group(
        "Tiresias",
        click.option("--scheme", multiple=True, help="The placement scheme.  [default: count; yarn with --cluster]"),
        click.option(
            "--distribution",
            type=FILE,
            help="Samples of job sizes in GPU-seconds, for the Gittins index.  [default: Tiresias's own]",
        ),
        click.option("--exact-demotion", is_flag=True, help="Demote a job as soon as it reaches a DLAS limit."),
    ),
    option_group(
        "Blox",
        click.option(
            "--placement", multiple=True, help="The placement policy: scattered or consolidated.  [default: scattered]"
        ),
        click.option(
            "--admission",
            multiple=True,
            help="The admission policy: all, or a load factor such as 1.2.  [default: all]",
        ),
        _seconds("--round", "round_s", 300.0, "The length of a scheduling round, in seconds.", least=1),
    ),
    option_group(
        "DeepBoot",
        _seconds(
            "--fast-restart", "fast_restart_s", None, "Turn on fast elasticity, with a delay of this many seconds."
        ),
        _seconds("--cold-start", "cold_start_s", 5.0, "The seconds that a new inference replica takes to start."),
        click.option(
            "--protect-scale",
            type=Number(0, 1000),
            default=1.0,
            metavar="X",
            help="Multiply the time for which an idle replica's GPU is not lent out. 0 removes the replica at once.",
        ),
    ),
)


def listed(typed: Iterable[str]) -> list[str]:
    """From an option that may be repeated, or have commas."""
    return list(dict.fromkeys(name.strip() for names in typed for name in names.split(",")))


@dataclass(frozen=True)
class Choices:
    policies: list[Policy]  # every combination of the names and stages
    setup: Setup
    settings: SystemSettings

    @property
    def has_mig_policy(self) -> bool:
        return any(isinstance(it, str) for it in self.policies)


def choices_from(names: Sequence[str], options: dict[str, Any]) -> Choices:
    """`options` are those of `setup_options` and `system_options`."""
    described, per_node = options.pop("cluster"), options.pop("gpus_per_node")
    if described and described.gpus != options["gpus"]:
        raise MisoError(f"--gpus is {options['gpus']}, but the cluster file has {described.gpus}. Give only one.")
    stages = [
        listed(options.pop(name)) or [default]
        for name, default in (
            ("scheme", "yarn" if described else "count"),
            ("placement", "scattered"),
            ("admission", "all"),
        )
    ]
    distribution, speedups = options.pop("distribution"), options.pop("speedups")
    own = ("tracked", "exact_demotion", "round_s", "fast_restart_s", "cold_start_s", "protect_scale")
    constants = {name: options.pop(name) for name in own}
    policies = list(dict.fromkeys(_policy(name, *stage) for name in listed(names) for stage in product(*stages)))
    setup = setup_from(**options)
    settings = SystemSettings(
        described or cluster_of(setup.gpus, min(per_node, setup.gpus)),
        seed=setup.seed,
        distribution=read_distribution(distribution) if distribution else (),
        scalings=read_scalings(speedups) if speedups else {},
        restart_s=setup.restart_cost_s,
        **constants,
    )
    echo_notes(_unused_options(policies))
    return Choices(policies, setup, settings)


def _unused_options(policies: Sequence[Policy]) -> Iterator[str]:
    context = click.get_current_context()
    has_plugin = any(isinstance(it, str) and it not in NAMES for it in policies)  # it may read any MIG policy's option
    for param in context.command.params:
        owner = next((name for name, own in _OPTIONS_OF.items() if param.name in own), None)
        is_typed = context.get_parameter_source(param.name or "") is click.core.ParameterSource.COMMANDLINE
        if has_plugin and owner not in SYSTEMS:
            continue
        if owner and is_typed and not any(str(policy).startswith(owner) for policy in policies):
            yield f"{param.opts[0]} is an option of {owner}, and changes nothing here."


def _policy(name: str, scheme: str, placement: str, admission: str) -> Policy:
    if is_system(name):
        return system_named(name, scheme, placement, admission)
    try:
        return require_known(name)
    except MisoError:
        names = installed_names()
        if name.lower().partition(":")[0] in names:
            raise
        raise unknown_choice("policy", name, [*names, *(f"{it}:NAME" for it in SYSTEMS[:2]), SYSTEMS[2]]) from None


def echo_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"Note: {note}", err=True)
