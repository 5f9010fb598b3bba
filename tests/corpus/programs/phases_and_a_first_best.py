"""Epochs from 1, loaders looked up by phase, and a best model that is first saved before the loop, in three ways."""

import os

import torch
from common import Noisy, loss_of, network, weights
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from slurm_miso.job.torch import epochs


def save_best():
    torch.save(model.state_dict(), "best.pt")
    save_file(model.state_dict(), "best.safetensors")
    torch.save(model.state_dict(), "draft.pt")
    os.replace("draft.pt", "best_atomic.pt")


model = network()
optimizer = torch.optim.Adam(model.parameters(), 0.05)
loaders = {"train": DataLoader(Noisy(), 8, shuffle=True), "validate": DataLoader(Noisy(16), 8)}
save_best()

for epoch, _ in epochs(range(1, 6), loaders["train"], model, optimizer):
    for phase in ("train", "validate"):
        model.train(phase == "train")
        for batch in loaders[phase]:
            loss = loss_of(model, batch)
            if phase == "train":
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
    if epoch == 1:
        save_best()

print("RESULT", weights(model), weights(torch.load("best.pt")), epoch)
