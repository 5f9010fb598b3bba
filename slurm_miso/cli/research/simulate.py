from pathlib import Path
from typing import Any

import click

from slurm_miso.cli.options import GroupedCommand, echo_json, json_option
from slurm_miso.cli.options.simulation_options import FILE, progress_bar, setup_options
from slurm_miso.cli.options.system_options import POLICY_HELP, choices_from, echo_notes, system_options
from slurm_miso.cli.options.whole_site_options import (
    BACKFILL,
    node_size_from,
    replay_site,
    site_from,
    whole_site_options,
    with_routing,
)
from slurm_miso.model.words import counted
from slurm_miso.simulator.cases import Case, notes_of, run_case
from slurm_miso.simulator.whole_site.description import Resizable
from slurm_miso.simulator.workload import read_workload

_LINES = {
    "mean_jct_s": "mean completion time  {:10,.0f} s",
    "p99_jct_s": "99th percentile       {:10,.0f} s",
    "mean_wait_s": "mean wait             {:10,.0f} s",
    "small_jct_s": "mean for one-GPU jobs {:10,.0f} s",
    "large_wait_s": "wait of larger jobs   {:10,.0f} s",
    "mean_responsiveness_s": "mean responsiveness   {:10,.0f} s",
    "inference_mean_jct_s": "mean for inference    {:10,.1f} s",
    "makespan_s": "first to last         {:10,.0f} s",
    "gpu_hours": "GPU-hours held        {:10,.0f}",
    "restarts_per_job": "restarts for each job {:10.2f}",
    "sliced": "one-GPU jobs on slices{:10.1%}",
    "slowed": "slowed too much       {:10.1%}",
    "rerun": "run again             {:10.2%}",
    "plan_ms_p99": "one plan, 99th perc.  {:10.1f} ms",
}


@click.command("simulate", cls=GroupedCommand)
@click.option(
    "--trace", type=FILE, required=True, help="The job trace, in any format that `slurm-miso trace info` reads."
)
@click.option("--policy", default="adaptive", show_default=True, help=f"The policy: {BACKFILL}, {POLICY_HELP}")
@whole_site_options
@setup_options
@system_options
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    help="Write the schedule and each job's results to this directory.",
)
@json_option
def command(
    trace: Path,
    policy: str,
    out: Path | None,
    as_json: bool,
    pool: bool = False,
    dedicated: int | None = None,
    resizable: Resizable | None = None,
    route: bool = False,
    **options: Any,
) -> None:
    """Replay a job trace under one scheduling policy.

    The policy is either a MIG policy, which runs the daemon's own code, or a published scheduler of whole GPUs.
    With --pool, --dedicated or --policy backfill, it replays a whole site, with its jobs of several GPUs.
    """
    node_size = node_size_from(options)
    if pool or dedicated is not None or policy.lower() == BACKFILL:
        site = site_from(policy, options, pool=pool, dedicated=dedicated, resizable=resizable or "all")
        if route:
            site = with_routing(site, resizable)
        figures, title = replay_site(site, node_size, trace, out)
        _report(figures, title, as_json)
        return
    if route:
        raise click.UsageError("--route needs --pool.")
    if resizable or any(node_size):
        flag = "--resizable" if resizable else "A node's size"
        raise click.UsageError(f"{flag} is for a whole site. Add --pool, --dedicated N or --policy {BACKFILL}.")
    chosen = choices_from([policy], options)
    if len(chosen.policies) > 1:
        raise click.UsageError("simulate runs one policy. `slurm-miso compare` runs several.")
    setup, workload = chosen.setup, read_workload(trace)
    if chosen.has_mig_policy:
        workload = workload.for_slices(setup.model)
    with progress_bar() as bar:
        task = bar.add_task(policy, total=len(chosen.settings.tracked or list(workload.records)))
        result = run_case(Case(chosen.policies[0], workload, setup, chosen.settings, out), lambda: bar.advance(task))
    echo_notes(notes_of([workload], [result]))
    gpus = setup.model.name if chosen.has_mig_policy else "whole GPUs"
    _report(result.figures, f"on {setup.gpus} simulated {gpus}, under {result.policy}", as_json)


def _report(figures: dict[str, Any], title: str, as_json: bool) -> None:
    if as_json:
        echo_json(figures)
        return
    click.echo(f"{counted(figures['jobs'], 'job')} {title}")
    for figure, line in _LINES.items():
        if figure in figures:
            click.echo(f"  {line.format(figures[figure])}")
