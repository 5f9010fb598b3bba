"""Adds a measured workload to a `profiles.csv`. `speed/profiles.py` reads that file."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from slurm_miso.errors import MisoError
from slurm_miso.policies.speed.profiles import miso_curves, read_profiles
from slurm_miso.tables.rows import Row, read_rows, write_rows

__all__ = ["miso_curves", "read_profiles", "with_workload"]  # programs import the first two from here as well


def with_workload(path: Path, name: str, cells: Mapping[str, str]) -> str:
    """Returns the file's new text, in which this row replaces any of the same name. The file need not exist."""
    rows = list(read_rows(path, ["workload"])) if path.exists() and path.stat().st_size else []
    sizes = [{column for column in it if column.startswith("step_s_")} for it in (cells, *(row.cells for row in rows))]
    if any(not found <= sizes[0] for found in sizes):
        raise MisoError(f"{path} has the sizes of another GPU model. Name another file.")
    table = {row.text("workload"): _with_decimal_points(row) for row in rows} | {name: {"workload": name, **cells}}
    columns = [column for column in dict.fromkeys(column for row in table.values() for column in row) if column]
    text = io.StringIO()
    write_rows(text, columns, ([row.get(column, "") for column in columns] for row in table.values()))
    return text.getvalue()


def _with_decimal_points(row: Row) -> dict[str, str]:
    numbers = (column for column, typed in row.cells.items() if row.decimal_comma and re.fullmatch(r"\d+,\d+", typed))
    return row.cells | {column: str(row.number(column)) for column in numbers}
