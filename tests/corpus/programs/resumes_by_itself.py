"""Steps that begin where the program's own checkpoint says, a rate that follows from that, and a numbered log."""

import glob
import os

import torch
from common import network, table, weights

from slurm_miso.job.torch import steps

features, labels = table()
model, start = network(), 0
optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
if os.path.exists("last.pt"):
    last = torch.load("last.pt")
    model.load_state_dict(last["model"])
    optimizer.load_state_dict(last["optimizer"])
    start = last["step"] + 1
noise = 0.1 / (1 + start)
log = f"losses_{len(glob.glob('losses_*.csv'))}.csv"

for step in steps(range(start, 30), model, optimizer):
    rows = torch.randint(len(features), (8,))
    loss = torch.nn.functional.mse_loss(model(features[rows] + noise * torch.randn(4)), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with open(log, "a") as file:
        print(step, loss.item(), sep=",", file=file)
    if step % 5 == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, "last.pt")

print("RESULT", weights(model), start, step)
