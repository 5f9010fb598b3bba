from pathlib import Path

import click

from slurm_miso.cli.options import echo_json, json_option
from slurm_miso.model.words import counted
from slurm_miso.simulator.traces.formats import read_history
from slurm_miso.simulator.traces.overview import overview


@click.group("trace")
def command() -> None:
    """Inspect a job trace or an accounting history."""


@command.command("info")
@click.argument("trace", type=click.Path(dir_okay=False, path_type=Path))
@json_option
def info(trace: Path, as_json: bool) -> None:
    """Summarise TRACE: its format, its jobs, and what was skipped and why."""
    history = read_history(trace)
    facts = overview(history)
    if as_json:
        echo_json(facts)
    else:
        click.echo(f"{counted(facts.jobs, 'job')} in the format {facts.format}")
        click.echo(f"  ran on GPUs and ended  {facts.gpu_jobs:12,}")
        click.echo(f"    on one GPU or slice  {facts.single_gpu_jobs:12,}")
        click.echo(f"    on MIG slices        {facts.slice_jobs:12,}")
        click.echo(f"    with GPU memory use  {facts.jobs_with_usage:12,}")
        click.echo(f"    with average use     {facts.jobs_with_mean_use:12,}")
        click.echo(f"  GPUs of the largest    {facts.largest_job_gpus:12,}")
        click.echo(f"  GPU-hours              {facts.gpu_seconds / 3600:14,.1f}")
        click.echo(f"  days of submissions    {facts.span_s / 86400:14,.1f}")
        for skip in history.describe_skips():
            click.echo(f"  skipped: {skip}")
    for note in history.notes:
        click.echo(note, err=as_json)
