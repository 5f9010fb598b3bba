"""`mps-mixes.csv`: a row for each job of each mix, with its step times under MPS and on slices."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from slurm_miso import assets
from slurm_miso.errors import MisoError
from slurm_miso.policies.speed.curve import Vector
from slurm_miso.policies.speed.predictor import CAPS, MOST_JOBS, SIZES
from slurm_miso.tables.rows import Row, read_rows

MEASURED = assets.DATA / "miso/mps-mixes.csv"
MPS_COLUMNS = tuple(f"mps_{cap}" for cap in CAPS)
MIG_COLUMNS = tuple(f"mig_{size}g" for size in SIZES)
_KINDS = {"1": 1.0, "1.0": 1.0, "true": 1.0, "0": -1.0, "0.0": -1.0, "false": -1.0}


@dataclass(frozen=True)
class Mix:
    rows: Sequence[Row]
    times: Vector
    kinds: Vector  # as `predictor.features` takes them

    def targets(self) -> Vector:
        return _numbers(self.rows, MIG_COLUMNS[:3])


def read_mixes(path: Path) -> list[Mix]:
    """A file with no `mix` column is one mix."""
    groups: dict[str, list[Row]] = {}
    for row in read_rows(path, MPS_COLUMNS):
        rows = groups.setdefault(row.text("mix") if "mix" in row.cells else "", [])
        if len(rows) == MOST_JOBS:
            raise row.problem(f"a mix has at most {MOST_JOBS} jobs. The column mix says which rows belong together.")
        rows.append(row)
    if not groups:
        raise MisoError(f"{path} has no jobs.")
    return [Mix(rows, _numbers(rows, MPS_COLUMNS), np.array(list(map(_kind, rows)))) for rows in groups.values()]


def _numbers(rows: Sequence[Row], columns: Sequence[str]) -> Vector:
    return np.array([[row.number(column, positive=True) for column in columns] for row in rows])


def _kind(row: Row) -> float:
    typed = row.cells.get("filler", "")
    if typed and typed.lower() not in _KINDS:
        raise row.problem(f"filler is {typed[:40]!r}, but must be 0 or 1.")
    return _KINDS.get(typed.lower(), 0.0)
