"""Predicts step times on MIG slices from those of a mix of jobs under MPS. docs/planner.md has the method and errors.

The network treats a mix as a set: each job sees itself and the mean of all, so their order cannot matter.

Inputs may be in any unit, and each job's three outputs are divided by the largest. The data name no workloads, so the
benchmark gives each job the family of the nearest measured curve.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from slurm_miso import assets
from slurm_miso.policies.speed.curve import Vector

CAPS = (100, 50, 14)  # percent of the GPU's threads
SIZES = (7, 4, 3, 2, 1)  # compute slices of an A100, whose share of the multiprocessors is a seventh of each
MOST_JOBS = 7
BLOCKS = 4
WEIGHTS_PATH = assets.DATA / "predictor.npz"
_LEAST_SHARE = 0.02  # of a job's slowest step time: the network has seen nothing faster


def features(times: Vector, kinds: Vector, present: Vector) -> Vector:
    """Builds the network's inputs, for any leading axes.

    `kinds` is 1 for a filler, -1 for a real job and 0 where that is not known.
    """
    scaled = np.maximum(times / times.max(axis=-1, keepdims=True), _LEAST_SHARE)
    logs = np.log(scaled)
    count = np.broadcast_to(present.sum(axis=-1, keepdims=True) / MOST_JOBS, kinds.shape)
    parts = 4 * scaled - 3, 2 * logs + 0.5, np.diff(logs) * (8, 2), np.stack([kinds, 2 * count - 1], axis=-1)
    return np.concatenate(parts, axis=-1)


def network(weights: Mapping[str, Any], inputs: Any, present: Any) -> Any:
    """The forward pass. It takes numpy arrays or PyTorch tensors, so training and prediction share this code."""
    share = (present / present.sum(axis=-1, keepdims=True))[..., None]
    state = inputs @ weights["in"] + weights["in_bias"]
    for block in range(BLOCKS):
        seen = (state @ weights[f"seen{block}"] + weights[f"seen_bias{block}"]).clip(min=0)
        mix = (seen * share).sum(axis=-2, keepdims=True) @ weights[f"mix{block}"]
        hidden = (state @ weights[f"own{block}"] + mix + weights[f"bias{block}"]).clip(min=0)
        state = state + hidden @ weights[f"out{block}"]
    return state @ weights["head"] + weights["head_bias"]


@dataclass(frozen=True)
class Predictor:
    """An ensemble of networks, along the first axis of each array. The prediction is their median."""

    weights: Mapping[str, Vector]

    def __call__(self, times: Vector, kinds: Vector | None = None) -> Vector:
        """Maps each job's step times at `CAPS` to its step times on `SIZES`, normalised as in MISO."""
        kinds = np.full(len(times), -1.0) if kinds is None else kinds
        order = np.lexsort([*times.T, kinds])  # a fixed order, so that rounding does not depend on the input's
        present = np.ones(len(times))
        outputs = network(self.weights, features(times[order], kinds[order], present), present)
        large = np.maximum(np.median(outputs, axis=0), _LEAST_SHARE)[order.argsort()]
        large = np.maximum.accumulate(large, axis=1)  # a smaller slice is never faster
        large /= large[:, -1:]
        return np.concatenate([large, smaller_sizes(large, self.weights["smaller"])], axis=1)


def line_inputs(large: Vector) -> Vector:
    """The slowdowns on 4g and 3g, and a constant."""
    return np.column_stack([large[:, 1:] / large[:, :1], np.ones(len(large))])


def smaller_sizes(large: Vector, lines: Vector) -> Vector:
    """Extrapolates the step times on 2g and 1g, such that a smaller slice is never faster."""
    times = line_inputs(large) @ lines * large[:, :1]
    return np.maximum.accumulate(np.maximum(times, large[:, 2:]), axis=1)


@cache
def shipped() -> Predictor:
    with np.load(WEIGHTS_PATH, allow_pickle=False) as arrays:
        return Predictor({name: arrays[name].astype(float) for name in arrays.files})
