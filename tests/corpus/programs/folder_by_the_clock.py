"""Writes into a folder that is named after the time at which it starts."""

import time
from pathlib import Path

import torch
from common import Noisy, loss_of, network, weights

from slurm_miso.job.torch import epochs

out = Path("runs", time.strftime("%Y-%m-%d_%H-%M-%S"))
out.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for epoch, loader in epochs(5, torch.utils.data.DataLoader(Noisy(), 8), model, optimizer):
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    torch.save(model.state_dict(), out / f"{epoch}.pt")
print("RESULT", weights(model))
