"""The checkpoints beside this file were written by commit e6250e5, as it ran this program and saved after 8 batches.

It sets no seed, so it also needs the startup-*.pickle, whose name follows from the command `python program.py`.
"""

import random
import sys

import numpy
import torch

rows = [{"x": torch.tensor([random.random(), random.random()]), "labels": torch.ones(1)} for _ in range(24)]
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))
frozen = torch.arange(5.0)
groups = [[{"weight": 1.0} for _ in range(40)] for _ in range(50)]
favourite, visited = groups[3][4], []
counts = dict.fromkeys(range(6000), 0)
flags = [False] * 6000
totals = numpy.zeros(3)


def loss_of(x, labels):
    record = random.choice(random.choice(groups))
    record["weight"] *= 0.5
    favourite["weight"] *= 0.9
    visited.append(record)
    visited[0]["weight"] += 1
    counts[len(visited)] += 1
    flags[len(visited)] = True
    totals[len(visited) % 3] += 1
    return torch.nn.functional.mse_loss(network(x), labels) * favourite["weight"]


if sys.argv[1] == "torch":
    from slurm_miso.job.torch import epochs

    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _, batches in epochs(3, loader, network, optimizer, schedule):
        for number, batch in enumerate(batches, 1):
            (number * loss_of(**batch)).backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()
elif sys.argv[1] == "lightning":
    import pytorch_lightning as pl

    class Module(pl.LightningModule):
        def training_step(self, batch, number):
            return loss_of(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    module = Module()
    module.network = network
    pl.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False).fit(module, loader)
else:
    import transformers

    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return {"loss": loss_of(x, labels)}

    model = Model()
    model.network = network
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, learning_rate=0.1, save_strategy="no", use_cpu=True, report_to="none"
    )
    transformers.Trainer(model, settings, train_dataset=rows).train()

weights = [value for parameter in network.parameters() for value in parameter.flatten().tolist()]
edits = sum(number * record["weight"] for number, group in enumerate(groups) for record in group)
print("\nRESULT", *weights, edits, sum(counts.values()), sum(flags), *totals)
