from pathlib import Path
from typing import Any

import click

from slurm_miso.cli.options import echo_json, json_option
from slurm_miso.cli.simulation_options import FILE, progress_bar, setup_from, setup_options
from slurm_miso.policies import NAMES, require_known
from slurm_miso.simulator.experiment import simulate, summarise
from slurm_miso.simulator.outputs import write_outputs
from slurm_miso.traces.jobs import read_trace


@click.command("simulate")
@click.option("--trace", type=FILE, required=True, help="A CSV file: job_id,submit_s,duration_s,workload.")
@click.option("--policy", default="adaptive", show_default=True, help=f"One of {', '.join(NAMES)}.")
@setup_options
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="A folder for the schedule and more.")
@json_option
def command(trace: Path, policy: str, out: Path | None, as_json: bool, **options: Any) -> None:
    """Replay a trace under one policy, with the daemon's own planner."""
    policy, setup = require_known(policy), setup_from(**options)
    jobs = read_trace(trace, setup.curves, setup.model)
    if out:
        out.mkdir(parents=True, exist_ok=True)
    with progress_bar() as bar:
        task = bar.add_task(policy, total=len(jobs))
        outcome = simulate(setup, policy, jobs, lambda: bar.advance(task))
    if out:
        write_outputs(out, setup, jobs, outcome)
    summary = summarise(jobs, outcome)
    if as_json:
        echo_json(summary)
        return
    click.echo(f"{summary.jobs:,} jobs on {setup.gpus} simulated {setup.model.name}, under {policy}")
    click.echo(f"  mean completion time  {summary.mean_jct_s:10,.0f} s")
    click.echo(f"  99th percentile       {summary.p99_jct_s:10,.0f} s")
    click.echo(f"  first to last         {summary.makespan_s:10,.0f} s")
    click.echo(f"  restarts for each job {summary.restarts_per_job:10.2f}")
    click.echo(f"  one plan, 99th perc.  {summary.plan_ms_p99:10.1f} ms")
