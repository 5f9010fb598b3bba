"""The options with which `simulate` replays a whole site, and that replay."""

from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import click

from slurm_miso.cli.options import Number, option_group
from slurm_miso.cli.options.simulation_options import progress_bar
from slurm_miso.cli.options.system_options import choices_from, echo_notes
from slurm_miso.simulator.cases import run_site
from slurm_miso.simulator.kinds import Kinds, add_kinds
from slurm_miso.simulator.whole_site.description import Resizable, Sharing, Site
from slurm_miso.simulator.whole_site.inputs import notes_on_limits, on_site
from slurm_miso.simulator.whole_site.node_size import node_size_of
from slurm_miso.simulator.whole_site.node_use import NOTHING, Resources
from slurm_miso.simulator.workload import ASSUMED_CURVES, read_workload

BACKFILL = "backfill"

node_size_options = (
    click.option(
        "--cpus-per-node",
        type=click.IntRange(1, 10**6),
        metavar="N",
        help="The CPUs that jobs can have on each node.  [default: the most that sacct shows in use]",
    ),
    click.option(
        "--ram-per-node",
        type=Number(0.001, 10**6),
        metavar="GIB",
        help="The RAM that jobs can have on each node, in GiB.  [default: the most that sacct shows in use]",
    ),
)
whole_site_options = option_group(
    "A whole site",
    click.option("--pool", is_flag=True, help="Leave the GPUs with Slurm, and borrow one while slices are wanted."),
    click.option(
        "--dedicated",
        type=click.IntRange(0),
        metavar="N",
        help="Give N of the GPUs to slices for good. Without --pool, one-GPU jobs run only on those.",
    ),
    click.option(
        "--resizable",
        type=click.Choice(get_args(Resizable)),
        help="Which one-GPU jobs can be resized; half is those with an even id.  [default: all]",
    ),
    click.option(
        "--route",
        is_flag=True,
        help="With --pool: every job asks for whole GPUs, and the daemon's router decides which get a slice.",
    ),
    *node_size_options,
    click.option("--estimate", is_flag=True, hidden=True, expose_value=False, deprecated="The planner always runs."),
)


def node_size_from(options: dict[str, Any]) -> Resources:
    return Resources(options.pop("cpus_per_node") or 0, round(1024 * (options.pop("ram_per_node") or 0)))


def site_from(policy: str, options: dict[str, Any], *, pool: bool, dedicated: int | None, resizable: Resizable) -> Site:
    is_backfill = policy.lower() == BACKFILL
    if is_backfill and (pool or dedicated is not None):
        raise click.UsageError(f"--policy {BACKFILL} uses whole GPUs only. Leave out --pool and --dedicated.")
    chosen = choices_from(["adaptive" if is_backfill else policy], options)
    if len(chosen.policies) > 1 or not isinstance(chosen.policies[0], str):
        raise click.UsageError("--pool and --dedicated need one MIG policy, such as adaptive.")
    if chosen.settings.tracked:
        raise click.UsageError("--track does not apply to a whole site. Use jobs.csv of --out.")
    sharing: Sharing = "backfill" if is_backfill else "pool" if pool else "split"
    per_node = chosen.settings.cluster.gpus_per_node
    return Site(chosen.setup, sharing, resizable, dedicated or 0, per_node, chosen.policies[0])


def with_routing(site: Site, resizable: Resizable | None) -> Site:
    if site.sharing != "pool":
        raise click.UsageError("--route needs --pool.")
    if resizable not in (None, "none"):
        raise click.UsageError("with --route no job is resizable. Leave out --resizable.")
    if site.policy != "adaptive":
        raise click.UsageError("--route runs under the policy adaptive. Leave out --policy.")
    return replace(site, routes=True, resizable="none")


def replay_site(site: Site, node_size: Resources, trace: Path, out: Path | None) -> tuple[dict[str, Any], str]:
    """The figures, and the words that describe the run."""
    workload = read_workload(trace)
    records, notes = list(workload.records), list(workload.notes)
    if site.routes and (kinds := add_kinds(records)) != Kinds.RECORDED:
        notes.append(kinds.value)
    counted_size, note = node_size_of(records, site.setup.gpus, site.gpus_per_node, node_size)
    if counted_size != NOTHING or node_size != NOTHING:
        notes.append(note)
    site, jobs = on_site(replace(site, node_size=counted_size), workload)
    if not workload.names_curves and site.sharing != "backfill":
        notes.append(ASSUMED_CURVES)
    notes += notes_on_limits(records)
    with progress_bar() as bar:
        task = bar.add_task(site.sharing, total=len(jobs))
        figures = run_site(site, jobs, out, lambda: bar.advance(task)).figures
    echo_notes(notes)
    how = {
        "backfill": "as whole GPUs with backfill",
        "pool": f"in one pool, under {site.policy}",
        "split": f"{site.dedicated} of them dedicated, under {site.policy}",
    }[site.sharing]
    if site.routes:
        how += ", with routing"
    return figures, f"on {site.setup.gpus} simulated {site.setup.model.name}, {how}"
