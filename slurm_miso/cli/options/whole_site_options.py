"""The options with which `simulate` replays a whole site, and that replay."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

import click

from slurm_miso.cli.options import option_group
from slurm_miso.cli.options.simulation_options import progress_bar
from slurm_miso.cli.options.system_options import choices_from, echo_notes
from slurm_miso.errors import MisoError
from slurm_miso.simulator.whole_site import Site, estimate_site, simulate_site, site_jobs
from slurm_miso.simulator.whole_site.description import Resizable, Sharing
from slurm_miso.simulator.whole_site.files import write_site_outputs
from slurm_miso.simulator.whole_site.inputs import ASSUMED_LIMITS
from slurm_miso.simulator.workload import ASSUMED_CURVES, read_workload

BACKFILL = "backfill"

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
        help="With --pool: every job asks for whole GPUs, and the daemon's router decides which get a slice. "
        "The trace needs the column kind.",
    ),
    click.option(
        "--estimate",
        is_flag=True,
        help="Use a quick model in place of the planner, for a long history. It gives figures, but no schedule.",
    ),
)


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


def with_routing(site: Site, resizable: Resizable | None, *, estimate: bool) -> Site:
    if site.sharing != "pool":
        raise click.UsageError("--route needs --pool.")
    if estimate:
        raise click.UsageError("--estimate has no model of routing. Leave it out.")
    if resizable not in (None, "none"):
        raise click.UsageError("with --route no job is resizable. Leave out --resizable.")
    if site.policy != "adaptive":
        raise click.UsageError("--route runs under the policy adaptive. Leave out --policy.")
    return replace(site, routes=True, resizable="none")


def replay_site(site: Site, trace: Path, out: Path | None, *, estimate: bool) -> tuple[dict[str, Any], str]:
    """The figures, and the words that describe the run."""
    if estimate and (out or site.policy != "adaptive"):
        raise click.UsageError("--estimate models adaptive and makes no schedule. Leave out --policy and --out.")
    workload = read_workload(trace)
    setup, jobs = site_jobs(workload, site.setup)
    if site.routes and not any(job.kind for job in jobs):
        raise MisoError(f"no job of {trace} has a kind, so none could be routed. Give a site's trace the column kind.")
    site = replace(site, setup=setup)
    notes = list(workload.notes)
    if not workload.names_curves and site.sharing != "backfill":
        notes.append(ASSUMED_CURVES)
    if any(it.limit_s is None for it in workload.records):
        notes.append(ASSUMED_LIMITS)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    with progress_bar() as bar:
        task = bar.add_task(site.sharing, total=len(jobs))
        if estimate:
            figures = asdict(estimate_site(site, jobs, lambda: bar.advance(task)))
        else:
            schedule = simulate_site(site, jobs, lambda: bar.advance(task))
            figures = schedule.summary()
            if out:
                write_site_outputs(out, jobs, schedule)
    echo_notes(notes)
    how = {
        "backfill": "as whole GPUs with backfill",
        "pool": f"in one pool, under {site.policy}",
        "split": f"{site.dedicated} of them dedicated, under {site.policy}",
    }[site.sharing]
    if site.routes:
        how += ", with routing"
    if estimate:
        how += " (estimated)"
    return figures, f"on {setup.gpus} simulated {setup.model.name}, {how}"
