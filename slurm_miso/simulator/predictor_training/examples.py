"""Measured mixes as arrays, and a model's error on them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slurm_miso.policies.speed.curve import Vector
from slurm_miso.policies.speed.predictor import MOST_JOBS, Predictor
from slurm_miso.simulator.traces.mixes import Mix

_TEST_EVERY = 10


class Examples(NamedTuple):
    """A row for each mix, padded to seven jobs."""

    times: Vector
    kinds: Vector
    present: Vector
    targets: Vector
    scored: Vector  # 1 for a real job

    @classmethod
    def of(cls, mixes: Sequence[Mix]) -> "Examples":
        def padded(values: Vector, fill: float) -> Vector:
            return np.concatenate([values, np.full((MOST_JOBS - len(values), *values.shape[1:]), fill)])

        kinds = np.array([padded(mix.kinds, 1) for mix in mixes])
        return cls(
            np.array([padded(mix.times, 1) for mix in mixes]),
            kinds,
            np.array([padded(np.ones(len(mix.times)), 0) for mix in mixes]),
            np.array([padded(mix.targets(), 1) for mix in mixes]),
            (kinds < 1).astype(float),
        )

    def split(self) -> tuple["Examples", "Examples"]:
        """Returns the training set and the test set, which is every tenth mix."""
        tested = np.arange(len(self.times)) % _TEST_EVERY == 0
        return Examples(*(part[~tested] for part in self)), Examples(*(part[tested] for part in self))

    def error_of(self, predicted: Vector) -> float:
        """The mean absolute error over the real jobs, without the fillers."""
        return float(np.average(np.abs(predicted - self.targets).mean(axis=-1), weights=self.scored))

    def predicted_by(self, predictor: Predictor) -> Vector:
        predicted = np.ones_like(self.targets)
        for mix, present in enumerate(self.present > 0):
            predicted[mix, present] = predictor(self.times[mix, present], self.kinds[mix, present])[:, :3]
        return predicted
