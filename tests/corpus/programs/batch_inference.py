"""Writes one prediction for each input, and leaves out those that its output folder already has."""

import os
from pathlib import Path

import torch
from common import network, table

from slurm_miso.job.torch import epochs

torch.manual_seed(0)
model, (features, _) = network().eval(), table(40)
os.makedirs("predictions", exist_ok=True)
finished = {path.stem for path in Path("predictions").glob("*.txt")}
waiting = [number for number in range(40) if str(number) not in finished]

for _, numbers in epochs(1, waiting, model):
    for number in numbers:
        with torch.no_grad():
            Path(f"predictions/{number}.txt").write_text(f"{model(features[number : number + 1]).item()}\n")

print("RESULT", len(os.listdir("predictions")))
