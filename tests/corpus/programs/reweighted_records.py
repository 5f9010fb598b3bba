"""Hard-example mining: the loop edits a list of 6,000 records, which its data set reads as a global variable."""

import random

import torch
from common import network, weights

from slurm_miso.job.torch import epochs

records = [{"x": [random.random() for _ in range(4)], "weight": 1.0, "losses": []} for _ in range(6000)]
pool, hard = records[:200], []


class Pool(torch.utils.data.Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, number):
        return number, torch.tensor(pool[number]["x"]), pool[number]["weight"]


model = network()
optimizer = torch.optim.SGD(model.parameters(), 0.05)
loader = torch.utils.data.DataLoader(Pool(), 8, shuffle=True)

for _epoch, loader in epochs(5, loader, model, optimizer):
    random.shuffle(pool)
    for numbers, x, weight in loader:
        losses = (model(x) - x.sum(1, keepdim=True)).square().flatten()
        optimizer.zero_grad()
        (losses * weight).mean().backward()
        optimizer.step()
        for number, loss in zip(numbers.tolist(), losses.tolist()):
            pool[number]["losses"].append(loss)
            pool[number]["weight"] *= 0.8
        hard.append(random.choice(records))
        for record in hard:
            record["weight"] += 0.01

print("RESULT", weights(model), sum(it["weight"] for it in records), sum(sum(it["losses"]) for it in records))
