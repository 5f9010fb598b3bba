import sys
from pathlib import Path

import click

from slurm_miso.cli.options.simulation_options import FILE
from slurm_miso.policies.speed.predictor import shipped
from slurm_miso.simulator.traces.mixes import MIG_COLUMNS, MPS_COLUMNS, read_mixes
from slurm_miso.tables.rows import write_rows


@click.command("predict")
@click.argument("mixes", type=FILE)
@click.option("--all-sizes", is_flag=True, help="Also print the columns mig_2g and mig_1g.")
def command(mixes: Path, all_sizes: bool) -> None:
    """Predict step times on MIG slices from step times under MPS.

    Reads the CSV file MIXES, and prints its rows with the mig_* columns filled in.
    """
    filled, rows = MIG_COLUMNS if all_sizes else MIG_COLUMNS[:3], {}
    for mix in read_mixes(mixes):
        for row, times in zip(mix.rows, shipped()(mix.times, mix.kinds), strict=True):
            rows[row.line] = row.cells | {name: f"{row.number(name)}" for name in MPS_COLUMNS if row.decimal_comma}
            rows[row.line] |= {name: f"{time:.4f}" for name, time in zip(filled, times, strict=False)}
    columns = [name for name in dict.fromkeys(name for cells in rows.values() for name in cells) if name]
    write_rows(sys.stdout, columns, ([rows[line].get(name, "") for name in columns] for line in sorted(rows)))
