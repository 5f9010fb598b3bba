"""A hand-written loop, which appends to a table, rewrites a summary, and replaces its best model."""

import json
from pathlib import Path

import pace
import torch
from network import Noisy, layers, weights

from slurm_miso.job.torch import epochs

model, best, step = layers(), float("inf"), 0
optimizer = torch.optim.Adam(model.parameters(), 0.01)
Path("summary.json").write_text("[]")
for epoch, loader in epochs(pace.STEPS // 20, torch.utils.data.DataLoader(Noisy(), 4, shuffle=True), model, optimizer):
    total = 0.0
    for batch in loader:
        pace.step(step)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"])
        loss.backward()
        optimizer.step()
        total, step = total + loss.item(), step + 1
        with Path("losses.csv").open("a") as table:
            print(step, loss.item(), sep=",", file=table)
        print("RESULT of step", step)
    Path("summary.json").write_text(json.dumps([*json.loads(Path("summary.json").read_text()), total]))
    if total < best:
        best = total
        for older in Path().glob("best-*.pt"):
            older.unlink()
        torch.save(model.state_dict(), f"best-{epoch}.pt")
print("RESULT", weights(model), best)
