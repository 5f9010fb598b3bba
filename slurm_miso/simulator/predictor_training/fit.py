"""The training loop. The same seed gives the same weights, on one kind of processor."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from slurm_miso.policies.speed.curve import Curve, Vector
from slurm_miso.policies.speed.predictor import BLOCKS, Predictor, features, line_inputs, network
from slurm_miso.simulator.predictor_training.examples import Examples

_WIDTH, _BATCH, _RATE, _DECAY = 64, 64, 4e-3, 0.15
_JITTER = 0.004  # on each step time
# Shares of an epoch's mixes: live mixes have no fillers, and an input file may not mark them.
_WITHOUT_FILLERS, _UNMARKED = 0.2, 0.15
_FILLER_WEIGHT = 0.05


def fit(examples: Examples, curves: Iterable[Curve], seed: int, epochs: int, members: int = 3) -> Predictor:
    fitted = [_fit_member(examples, np.random.default_rng([seed, member]), epochs) for member in range(members)]
    weights = {name: np.stack([np.atleast_2d(member[name]) for member in fitted]) for name in fitted[0]}
    return Predictor(weights | {"smaller": fit_lines(list(curves))})


def fit_lines(curves: Sequence[Curve]) -> Vector:
    """Fits the slowdowns on 2g and 1g as linear functions of the slowdowns on 4g and 3g."""
    lines = []
    for size in (2, 1):
        times = np.array(
            [1 / np.array(it.speeds[::-1])[[0, 1, 2, 5 - size]] for it in curves if len(it.speeds) > 5 - size]
        )
        lines.append(np.linalg.lstsq(line_inputs(times[:, :3]), times[:, 3], rcond=None)[0])
    return np.column_stack(lines)


def _fit_member(examples: Examples, random: np.random.Generator, epochs: int) -> dict[str, Vector]:
    inputs = features(examples.times, examples.kinds, examples.present).shape[-1]
    start = {"in": random.normal(0, inputs**-0.5, (inputs, _WIDTH)), "in_bias": np.zeros(_WIDTH)}
    for block in range(BLOCKS):
        for name, scale in (("seen", 1), ("mix", 1), ("own", 1), ("out", 0.3)):
            start[f"{name}{block}"] = random.normal(0, scale * _WIDTH**-0.5, (_WIDTH, _WIDTH))
        start[f"seen_bias{block}"], start[f"bias{block}"] = np.zeros((2, _WIDTH))
    start |= {"head": np.zeros((_WIDTH, 3)), "head_bias": examples.targets.mean(axis=(0, 1))}
    weights = {name: torch.tensor(value, dtype=torch.float32, requires_grad=True) for name, value in start.items()}

    def epoch() -> tuple[Vector, ...]:
        draw = random.random((len(examples.times), 1))
        present = np.where(draw < _WITHOUT_FILLERS, examples.kinds < 1, examples.present)
        kinds = np.where(draw > 1 - _UNMARKED, 0.0, examples.kinds)
        times = examples.times * np.exp(random.normal(0, _JITTER, examples.times.shape))
        importance = present * np.where(examples.kinds < 1, examples.scored, _FILLER_WEIGHT)
        return features(times, kinds, present), present, examples.targets, importance

    descend(lambda *batch: network(weights, *batch), weights.values(), epoch, random, epochs)
    return {name: value.detach().numpy() for name, value in weights.items()}


def descend(
    model: Callable[..., Any],
    parameters: Iterable[Any],
    epoch: Callable[[], tuple[Vector, ...]],
    random: np.random.Generator,
    epochs: int,
) -> None:
    """Trains `model`. `epoch` returns its inputs, then the targets, and last each job's weight in the loss."""
    torch.set_num_threads(1)
    optimiser = torch.optim.AdamW(parameters, _RATE, weight_decay=_DECAY, fused=True)
    batches = -(-len(epoch()[0]) // _BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, _RATE, total_steps=epochs * batches, pct_start=0.1)
    for _ in range(epochs):
        tensors = [torch.tensor(part, dtype=torch.float32) for part in epoch()]
        for chosen in np.array_split(random.permutation(len(tensors[0])), batches):
            *inputs, targets, importance = (part[chosen] for part in tensors)
            loss = ((model(*inputs) - targets).abs().mean(-1) * importance).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
