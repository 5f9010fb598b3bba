"""Each start takes the next free run folder."""

import os

import torch
from common import Noisy, loss_of, network, weights
from torch.utils.data import DataLoader

from slurm_miso.job.torch import epochs

number = 0
while os.path.exists(f"results/try{number}"):
    number += 1
os.makedirs(f"results/try{number}", exist_ok=True)
model = network()
optimizer = torch.optim.Adam(model.parameters(), 0.05)

for epoch, loader in epochs(5, DataLoader(Noisy(), 8, shuffle=True), model, optimizer):
    for batch in loader:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
    torch.save(model.state_dict(), f"results/try{number}/{epoch}.pt")

print("RESULT", weights(model))
