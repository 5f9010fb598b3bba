import sys
from itertools import islice

import click

from slurm_miso.cli.options import Number
from slurm_miso.simulator.traces.blox_stream import Stream
from slurm_miso.simulator.traces.generator import generate
from slurm_miso.simulator.traces.jobs import write_trace
from slurm_miso.simulator.traces.published import write_tiresias


@click.command("generate")
@click.option(
    "--jobs",
    "count",
    type=click.IntRange(1, 10**6),
    default=100,
    show_default=True,
    metavar="N",
    help="The number of jobs.",
)
@click.option(
    "--gap",
    "mean_gap_s",
    type=Number(0, 1e6),
    default=60.0,
    show_default=True,
    metavar="S",
    help="The mean time between arrivals, in seconds.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, metavar="N", help="The random seed.")
@click.option(
    "--flat", is_flag=True, help="Use one arrival rate. By default the first third of the jobs arrive twice as fast."
)
@click.option(
    "--fillers",
    type=click.IntRange(0),
    default=0,
    metavar="GPUS",
    help="Start with this many jobs at time 0, to fill the GPUs.",
)
@click.option(
    "--subset", is_flag=True, help="With fewer than 100 jobs, choose them at random instead of taking the first ones."
)
@click.option(
    "--workload",
    type=click.Choice(["miso", "blox", "blox-small"]),
    default="miso",
    show_default=True,
    help="Whose jobs to generate.",
)
def command(count: int, mean_gap_s: float, seed: int, flat: bool, fillers: int, subset: bool, workload: str) -> None:
    """Print a synthetic job trace.

    The trace has either MISO's measured jobs, arriving as in its paper, or Blox's synthetic jobs.
    """
    if workload == "miso":
        write_trace(sys.stdout, generate(count, mean_gap_s, seed, flat=flat, fillers=fillers, subset=subset))
    elif flat or fillers or subset or not mean_gap_s:
        raise click.UsageError("--flat, --fillers, --subset and --gap 0 can only be used with --workload miso.")
    else:
        write_tiresias(sys.stdout, islice(Stream(3600 / mean_gap_s, seed + 1, workload == "blox-small"), count))
