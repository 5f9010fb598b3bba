"""Takes the next trial from a journal that all workers share. With `take`, it only prints that trial's number."""

import sys
from pathlib import Path

journal = Path("journal.txt")


def take():
    number = journal.read_text().count("took") if journal.exists() else 0
    with journal.open("a") as file:
        print("took", number, file=file)
    return number


def train(number):
    import torch
    from common import network, table, weights

    from slurm_miso.job.torch import steps

    torch.manual_seed(0)
    model, (features, labels) = network(), table()
    optimizer = torch.optim.SGD(model.parameters(), 0.1 / (1 + number))
    for _ in steps(30, model, optimizer):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), labels).backward()
        optimizer.step()
    with journal.open("a") as file:
        print("done", number, weights(model), file=file)
    print("RESULT", number, weights(model))


if sys.argv[1:] == ["take"]:
    print(take())
elif sys.argv[1:]:
    train(int(sys.argv[1]))
else:
    for _ in range(2):
        train(take())
