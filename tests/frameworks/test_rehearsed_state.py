"""What a rehearsal makes of the state that the PyTorch adapter reports."""

import json
import sys

import pytest

from tests.helpers import miso

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(600)]
FINE_TUNING = """
import time, torch
from torch.optim.lr_scheduler import LinearLR, MultiStepLR, SequentialLR
from slurm_miso.job.torch import epochs
backbone = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)).requires_grad_(False).eval()
model = torch.nn.Sequential(backbone, torch.nn.Linear(4, 1))
optimizer = torch.optim.Adam(model[1].parameters(), 0.01)
schedule = SequentialLR(optimizer, [LinearLR(optimizer), MultiStepLR(optimizer, [1, 2])], [1])

class Scale:
    def __init__(self):
        self.weights, self.limits = torch.ones(3), [1, 2]
    def state_dict(self):
        return {{"weights": self.weights, "limits": self.limits}}
    def load_state_dict(self, state):
        self.weights.copy_({weights})
        self.limits = {limits}

scale = Scale()
for epoch, loader in epochs(4, range(10), model, optimizer, schedule, scale):
    for batch in loader:
        optimizer.zero_grad()
        model(torch.randn(3, 4)).square().mean().backward()
        optimizer.step()
        time.sleep(0.05)
    schedule.step()
"""


def rehearse(directory, **loaded):
    (directory / "train.py").write_text(FINE_TUNING.format(**loaded))
    return json.loads(miso("rehearse", "--json", sys.executable, "train.py", cwd=directory).stdout)


def test_frozen_layers_and_constant_settings_are_no_difference(tmp_path):
    report = rehearse(tmp_path, weights="state['weights']", limits="state['limits']")
    assert (report["verdict"], report["differences"]) == ("ready", [])
    assert "the training state" in report["compared"]


def test_constants_that_are_loaded_wrongly_are_a_difference(tmp_path):
    report = rehearse(tmp_path, weights="state['weights'] * 3", limits="state['limits'][::-1]")
    (difference,) = report["differences"]
    assert report["verdict"] == "not ready"
    assert ".weights" in difference and ".limits" in difference and "backbone" not in difference
