"""In the shape of nanoGPT: no loader, random windows, a warm-up, and a checkpoint at each better evaluation."""

import math
import os
import shutil

import torch
from common import weights

from slurm_miso.job.torch import steps

if os.path.exists("out"):
    shutil.rmtree("out")
os.makedirs("out")
torch.manual_seed(1337)
text = torch.randint(16, (2000,))
model = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 16))
optimizer = torch.optim.AdamW(model.parameters())
best_loss = 1e9


def loss_on_a_window():
    start = int(torch.randint(len(text) - 33, ()))
    return torch.nn.functional.cross_entropy(model(text[start : start + 32]), text[start + 1 : start + 33])


try:
    for step in steps(40, model, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 0.3 * min((step + 1) / 5, math.cos(step / 30))
        if step % 5 == 0:
            with torch.no_grad():
                estimate = float(loss_on_a_window())
            with open("out/log.txt", "a") as log:
                print(step, estimate, file=log)
            if estimate < best_loss:
                best_loss = estimate
                torch.save({"model": model.state_dict(), "step": step}, "out/checkpoint.pt")
        loss_on_a_window().backward()
        optimizer.step()
        optimizer.zero_grad()
finally:
    with open("uploads.txt", "a") as uploads:
        print("uploaded after step", step, file=uploads)
print("RESULT", weights(model), best_loss)
