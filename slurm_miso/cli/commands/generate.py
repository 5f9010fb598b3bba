import sys

import click

from slurm_miso.cli.options import Number
from slurm_miso.traces.generator import generate
from slurm_miso.traces.jobs import write_trace


@click.command("generate")
@click.option("--jobs", "count", type=click.IntRange(1, 10**6), default=100, show_default=True, metavar="N")
@click.option(
    "--gap", "mean_gap_s", type=Number(0, 1e6), default=60.0, show_default=True, metavar="S", help="Mean gap."
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, metavar="N")
@click.option("--flat", is_flag=True, help="Otherwise the first third of the jobs come twice as fast.")
@click.option("--fillers", type=click.IntRange(0), default=0, metavar="GPUS", help="This many jobs come at time 0.")
@click.option("--subset", is_flag=True, help="With under 100 jobs, draw them at random instead of taking the first.")
def command(count: int, mean_gap_s: float, seed: int, flat: bool, fillers: int, subset: bool) -> None:
    """Print a trace of MISO's measured jobs, with the arrivals of its paper."""
    write_trace(sys.stdout, generate(count, mean_gap_s, seed, flat=flat, fillers=fillers, subset=subset))
