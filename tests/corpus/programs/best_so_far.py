"""No seed, a random split, the best model so far, an epoch's mean, early stopping, and a CSV file that stays open."""

import csv

import numpy
import torch
from common import Noisy, loss_of, network, weights
from torch.utils.data import DataLoader, random_split

from slurm_miso.job.torch import epochs

training, validation = random_split(Noisy(64), [48, 16])
labels = list({"cat", "dog", "bird", "fish"})
offset = numpy.random.default_rng().normal() + numpy.random.rand()
model = network()
optimizer = torch.optim.Adam(model.parameters(), 0.05)
log = open("metrics.csv", "w", newline="")
rows = csv.writer(log)
rows.writerow(["epoch", "training", "validation"])
best, bad_epochs, history = float("inf"), 0, []

for epoch, loader in epochs(12, DataLoader(training, 8, shuffle=True), model, optimizer):
    model.train()
    total = 0.0
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        total += loss.item()
    model.eval()
    with torch.no_grad():
        score = sum(loss_of(model, batch).item() for batch in DataLoader(validation, 8)) + (epoch > 4)
    rows.writerow([epoch, total / len(loader), score])
    history.append(score)
    if score < best:
        best, bad_epochs = score, 0
        torch.save(model.state_dict(), "best.pt")
    elif (bad_epochs := bad_epochs + 1) == 4:
        break

print("RESULT", weights(model), best, history, labels, offset)
