"""Steps that draw from a generator of their own, whose position no checkpoint can hold."""

import torch
from common import Noisy, loss_of, network, weights

from slurm_miso.job.torch import steps


def forever(loader):
    while True:
        yield from loader


torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
batches = forever(torch.utils.data.DataLoader(Noisy(), 8, shuffle=True))
for _ in steps(30, model, optimizer):
    optimizer.zero_grad()
    loss_of(model, next(batches)).backward()
    optimizer.step()
print("RESULT", weights(model))
