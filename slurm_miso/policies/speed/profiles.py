"""Reads `profiles.csv`: each workload's step time on each size. An empty cell means that the workload does not fit."""

import re
from functools import cache
from pathlib import Path

from slurm_miso import assets, catalogue
from slurm_miso.errors import MisoError
from slurm_miso.model.geometry import GpuModel
from slurm_miso.model.snapshot import Floor
from slurm_miso.policies.speed.curve import Curve
from slurm_miso.tables.rows import Row, read_rows


@cache
def miso_curves() -> dict[str, Curve]:
    return read_profiles(assets.DATA / "miso/profiles.csv", catalogue.gpu_model(catalogue.DEFAULT_MODEL))


def read_profiles(path: Path, model: GpuModel) -> dict[str, Curve]:
    """The file is taken to be measured on `model` if it has that model's sizes, otherwise on an A100-40GB or A30."""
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


def _curve(row: Row, model: GpuModel) -> Curve:
    columns = [f"step_s_{profile.compute}g" for profile in model.profiles]
    smallest = next((size for size, column in enumerate(columns) if row.cells.get(column)), None)
    if smallest is None:
        return Curve((1.0,), (1.0,), 1.0, Floor(model.whole.memory_mib * 2**10))  # it fits no GPU
    steps_s = [row.number(column, positive=True) for column in columns[smallest:]]
    least = model.profiles[smallest]
    # 4g has no more memory than 3g, so a floor of 4g has to be expressed in compute slices.
    same_memory = smallest and model.profiles[smallest - 1].memory_mib >= least.memory_mib
    return Curve(
        shares=tuple(model.share(profile) for profile in model.profiles[smallest:]),
        speeds=tuple(steps_s[-1] / step_s for step_s in steps_s),
        step_s=steps_s[-1],
        floor=Floor(least.memory_mib, least.compute if same_memory else 1),
    )
