"""One task of a sweep: persistent workers, a sampler with state of its own, and a results file for all tasks."""

import os
import random

import torch
from common import network, table, weights

from slurm_miso.job.torch import epochs


class Rotating(torch.utils.data.Sampler):
    def __init__(self):
        self.order, self.shuffler = list(range(48)), random.Random(5)

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        self.shuffler.shuffle(self.order)
        return iter(list(self.order))


rate = 0.1 / (1 + int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)))
torch.manual_seed(0)
model = network()
optimizer = torch.optim.SGD(model.parameters(), rate)
data = torch.utils.data.TensorDataset(*table())
loader = torch.utils.data.DataLoader(data, 8, sampler=Rotating(), num_workers=1, persistent_workers=True)
checking = torch.utils.data.DataLoader(data, 48, num_workers=1, persistent_workers=True)
with open("results.csv", "a") as results:
    print("rate,epoch,loss", file=results)

for epoch, loader in epochs(5, loader, model, optimizer):
    for features, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), labels).backward()
        optimizer.step()
    for features, labels in checking:
        with open("results.csv", "a") as results:
            print(rate, epoch, torch.nn.functional.mse_loss(model(features), labels).item(), sep=",", file=results)

print("RESULT", weights(model))
