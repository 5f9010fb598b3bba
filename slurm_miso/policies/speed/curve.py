"""A measured speed curve. It carries over to another GPU model by share of the multiprocessors."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from slurm_miso.model.snapshot import Floor

Vector = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Curve:
    shares: tuple[float, ...]  # the share of the GPU of each size that the workload fits, rising to 1
    speeds: tuple[float, ...]  # relative to the whole GPU
    step_s: float  # on the whole GPU
    floor: Floor

    def at(self, shares: ArrayLike) -> Vector:
        """Interpolates linearly between the measurements, and down to a speed of 0 at a share of 0."""
        return np.asarray(np.interp(np.asarray(shares, float), (0.0, *self.shares), (0.0, *self.speeds)))
