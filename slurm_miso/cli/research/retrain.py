import importlib.util
from pathlib import Path

import click
import numpy as np

from slurm_miso.cli.options.simulation_options import FILE
from slurm_miso.errors import MisoError
from slurm_miso.simulator.predictor_training.examples import Examples
from slurm_miso.simulator.traces.mixes import MEASURED, read_mixes
from slurm_miso.simulator.traces.profiles import miso_curves

_LEAST_MIXES = 10


@click.command("retrain")
@click.argument("mixes", type=FILE, default=MEASURED)
@click.option("--out", type=FILE, required=True, help="The .npz file to write the weights to.")
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="The random seed.")
@click.option(
    "--epochs", type=click.IntRange(20), default=400, show_default=True, help="The number of training epochs."
)
def command(mixes: Path, out: Path, seed: int, epochs: int) -> None:
    """Train the MPS-to-MIG predictor on measured job mixes.

    MIXES defaults to MISO's measurements. Every tenth mix is held out, and used to report the error.
    """
    if not importlib.util.find_spec("torch"):
        raise MisoError("training needs PyTorch: pip install 'slurm-miso[training]'")
    from slurm_miso.simulator.predictor_training.fit import fit

    read = read_mixes(mixes)
    if len(read) < _LEAST_MIXES:
        raise MisoError(f"{mixes} has {len(read)} mixes, and training needs at least {_LEAST_MIXES}.")
    out.touch()  # a path that cannot be written fails now, and not after minutes
    training, test = Examples.of(read).split()
    predictor = fit(training, miso_curves().values(), seed, epochs)
    with out.open("wb") as file:
        np.savez_compressed(file, allow_pickle=False, **predictor.weights)
    click.echo(
        f"Mean absolute error on the real jobs of unseen mixes: {test.error_of(test.predicted_by(predictor)):.4f}"
    )
