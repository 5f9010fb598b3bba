"""Each epoch begins with an evaluation and a checkpoint, and trains in a comprehension over two zipped loaders."""

import torch
from common import Noisy, loss_of, network, weights
from torch.utils.data import DataLoader

from slurm_miso.job.torch import epochs

torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
unlabelled = DataLoader(Noisy(), 8, shuffle=True)
means = []


def train_on(batch, other):
    optimizer.zero_grad()
    loss = loss_of(model, batch) + model(other["x"]).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


for number, (epoch, loader) in enumerate(epochs(6, DataLoader(Noisy(), 8, shuffle=True), model, optimizer), 1):
    torch.save({"model": model.state_dict(), "score": model(torch.ones(2, 4))}, f"before-{epoch}.pt")
    losses = [train_on(batch, other) for batch, other in zip(loader, unlabelled)]
    means.append((number, sum(losses) / len(losses)))

print("RESULT", weights(model), means)
