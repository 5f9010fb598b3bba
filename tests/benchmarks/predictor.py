"""The predictor against other models: `python -m tests.benchmarks.predictor`. It needs PyTorch, and takes long."""

import timeit

import numpy as np
import torch
from torch import nn

from slurm_miso.policies.speed.predictor import shipped
from slurm_miso.simulator.predictor_training.examples import Examples
from slurm_miso.simulator.predictor_training.fit import descend, fit
from slurm_miso.simulator.traces.mixes import MEASURED, read_mixes
from slurm_miso.simulator.traces.profiles import miso_curves

EPOCHS = 100  # for the models that are trained once for each family


class UNet(nn.Module):
    """As MISO's paper describes it: encoders of 32 and 64 filters, a centre of 256, and two decoders, all 2 by 2."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self._block(1, 32), self._block(32, 64), self._block(64, 256)])
        self.up = nn.ModuleList([nn.ConvTranspose2d(256, 64, 2, 2), nn.ConvTranspose2d(64, 32, 2, 2)])
        self.merge = nn.ModuleList([self._block(128, 64), self._block(64, 32)])
        self.head = nn.Conv2d(32, 1, 1)

    @staticmethod
    def _block(inputs, outputs):
        return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(inputs, outputs, 2), nn.ReLU())

    def forward(self, times):
        skips = [self.down[0](nn.functional.pad(4 * times - 3, (0, 1, 0, 1))[:, None])]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        state = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            state = merge(torch.cat([up(state), skips.pop()], 1))
        return self.head(state)[:, 0, :7, :3] / 4 + 0.85


def constant(training, test):
    return np.median(training.targets[training.scored > 0], axis=0)


def linear(training, test):
    def inputs(examples):
        return np.concatenate([examples.times, examples.present[..., None]], axis=-1)

    real = training.scored > 0
    return inputs(test) @ np.linalg.lstsq(inputs(training)[real], training.targets[real], rcond=None)[0]


def unet(training, test):
    torch.manual_seed(0)
    model, random = UNet(), np.random.default_rng(0)

    def epoch():
        order = random.random(training.scored.shape).argsort(axis=1)
        rows = np.arange(len(order))[:, None]
        return training.times[rows, order], training.targets[rows, order], training.scored[rows, order]

    descend(model, model.parameters(), epoch, random, EPOCHS)
    return model(torch.tensor(test.times, dtype=torch.float32)).detach().numpy()


def ours(training, test):
    return test.predicted_by(fit(training, miso_curves().values(), 0, EPOCHS, members=1))


def families(examples):
    """The file names no workloads, so a job's is the one whose measured times are nearest to its own."""
    times = np.array([1 / np.array(curve.speeds[:-4:-1]) for curve in miso_curves().values()])
    gaps = np.abs(examples.targets[..., None, :] - times / times.max(axis=1, keepdims=True)).sum(axis=-1)
    return np.array([name.rpartition("_")[0] for name in miso_curves()])[gaps.argmin(axis=-1)]


def main():
    training, test = Examples.of(read_mixes(MEASURED)).split()
    once_ms = min(timeit.repeat(lambda: shipped()(test.times[-1]), number=100, repeat=5)) * 10
    print(f"shipped: {test.error_of(test.predicted_by(shipped())):.4f}, in {once_ms:.2f} ms for a mix of seven")
    without_fillers = test._replace(present=test.scored)
    print(f"shipped, not shown the fillers: {test.error_of(without_fillers.predicted_by(shipped())):.4f}", flush=True)
    for model in (constant, linear, ours, unet):
        errors = {"unseen mixes": test.error_of(model(training, test))}
        for family in sorted(set(families(test)[test.scored > 0])):
            others = training._replace(scored=training.scored * (families(training) != family))
            own = test._replace(scored=test.scored * (families(test) == family))
            errors[family] = own.error_of(model(others, own))
        errors["mean of the families"] = np.mean(list(errors.values())[1:])
        print(f"{model.__name__}:", ", ".join(f"{name} {error:.3f}" for name, error in errors.items()), flush=True)


if __name__ == "__main__":
    main()
