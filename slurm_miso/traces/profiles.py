"""`profiles.csv`: each workload's seconds for a step on each size. An empty cell means that it does not fit."""

import io
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from slurm_miso import assets, catalogue
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor
from slurm_miso.speed.curve import Curve
from slurm_miso.traces.table import Row, read_rows, write_rows


@cache
def miso_curves() -> dict[str, Curve]:
    return read_profiles(assets.DATA / "miso/profiles.csv", catalogue.gpu_model(catalogue.DEFAULT_MODEL))


def read_profiles(path: Path, model: GpuModel) -> dict[str, Curve]:
    """The file counts as measured on `model` if it has that model's sizes, and else on an A100-40GB or an A30."""
    curves: dict[str, Curve] = {}
    rows = list(read_rows(path, ["workload"]))
    if not rows:
        raise MisoError(f"{path} has no workloads.")
    sizes = {int(size[1]) for row in rows for name in row.cells if (size := re.fullmatch(r"step_s_(\d)g", name))}
    if sizes == {1, 2, 4} and model.whole.compute != 4:
        model = catalogue.gpu_model("A30")
    elif not sizes <= {profile.compute for profile in model.profiles}:
        model = catalogue.gpu_model(catalogue.DEFAULT_MODEL)
    for row in read_rows(path, ["workload", *(f"step_s_{profile.compute}g" for profile in model.profiles)]):
        if row.text("workload") in curves:
            raise row.problem(f"the workload {row.text('workload')!r} comes twice.")
        curves[row.text("workload")] = _curve(row, model)
    return curves


def with_workload(path: Path, name: str, cells: Mapping[str, str]) -> str:
    """The file's text, or a new one's, with this row in place of any of the same name."""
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


def _curve(row: Row, model: GpuModel) -> Curve:
    columns = [f"step_s_{profile.compute}g" for profile in model.profiles]
    smallest = next((size for size, column in enumerate(columns) if row.cells.get(column)), None)
    if smallest is None:
        return Curve((1.0,), (1.0,), 1.0, Floor(model.whole.memory_mib * 2**10))  # it fits no GPU
    steps_s = [row.number(column, positive=True) for column in columns[smallest:]]
    least = model.profiles[smallest]
    # 4g has no more memory than 3g, so only the count can say that a job starts there.
    same_memory = smallest and model.profiles[smallest - 1].memory_mib >= least.memory_mib
    return Curve(
        shares=tuple(model.share(profile) for profile in model.profiles[smallest:]),
        speeds=tuple(steps_s[-1] / step_s for step_s in steps_s),
        step_s=steps_s[-1],
        floor=Floor(least.memory_mib, least.compute if same_memory else 1),
    )
