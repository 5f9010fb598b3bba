"""How an elastic job speeds up with more whole GPUs: from a file, or by Amdahl's law."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from slurm_miso.errors import MisoError
from slurm_miso.tables.rows import read_rows

MAX_ELASTIC_GPUS = 64
_SERIAL_SHARE = 0.05
# Pollux's traces give no lengths. These are round assumptions, not measurements: (hours on one GPU, serial share).
_ASSUMED = {
    "ncf": (0.05, 1.0),
    "cifar10": (0.5, 0.10),
    "deepspeech2": (3.0, 0.05),
    "bert": (3.0, 0.05),
    "yolov3": (15.0, 0.05),
    "imagenet": (50.0, 0.02),
}
_OTHER = (1.0, _SERIAL_SHARE)


@dataclass(frozen=True)
class Scaling:
    speedups: tuple[float, ...]  # on 1, 2, ... GPUs; its length is the most that the job can use
    work_s: float  # on one GPU, for a trace that gives no length
    restart_s: float | None = None  # this and the next two override the run's own settings
    fast_restart_s: float | None = None
    cold_start_s: float | None = None

    def at(self, gpus: int) -> float:
        return self.speedups[min(gpus, len(self.speedups)) - 1] if gpus else 0.0


@cache
def _amdahl(hours: float, serial: float) -> Scaling:
    counts = range(1, 2 if serial == 1 else MAX_ELASTIC_GPUS + 1)
    return Scaling(tuple(1 / (serial + (1 - serial) / gpus) for gpus in counts), hours * 3600)


def scaling_of(application: str, known: Mapping[str, Scaling] | None = None) -> Scaling:
    name = application.lower()
    return (known or {}).get(name) or _amdahl(*_ASSUMED.get(name, _OTHER))


def read_scalings(path: Path) -> dict[str, Scaling]:
    """Reads rows of `application,gpus,speedup`, and interpolates linearly between the GPU counts."""
    points: defaultdict[str, dict[int, float]] = defaultdict(dict)
    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for row in read_rows(path, ["application", "gpus", "speedup"]):
        name, gpus = row.text("application").lower(), row.whole("gpus", positive=True)
        if gpus in points[name]:
            raise row.problem(f"{name} on {gpus} GPUs comes twice.")
        points[name][gpus] = row.number("speedup", positive=True)
        for column in ("work_s", "restart_s", "fast_restart_s", "cold_start_s"):
            if row.cells.get(column):
                times[name][column] = row.number(column, positive=column == "work_s")
    if not points:
        raise MisoError(f"{path} has no speed-ups.")
    scalings = {}
    for name, measured in points.items():
        counts, speedups = zip(*sorted(({1: 1.0} | measured).items()), strict=True)
        curve = np.interp(range(1, min(counts[-1], MAX_ELASTIC_GPUS) + 1), counts, speedups) / speedups[0]
        scalings[name] = Scaling(tuple(curve.tolist()), **{"work_s": scaling_of(name).work_s} | times[name])
    return scalings
