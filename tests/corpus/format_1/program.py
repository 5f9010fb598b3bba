"""The checkpoints beside this file were written by release 0.1.0, as it ran this program and saved after 8 batches."""

import sys

import torch

torch.manual_seed(0)
rows = [{"x": torch.randn(2), "labels": torch.randn(1)} for _ in range(24)]
loader = torch.utils.data.DataLoader(rows, 4, shuffle=True)
network = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(2, 1))


def loss_of(x, labels):
    return torch.nn.functional.mse_loss(network(x), labels)


if sys.argv[1] == "torch":
    from slurm_miso.job.torch import epochs

    optimizer = torch.optim.Adam(network.parameters(), 0.1)
    for _, batches in epochs(3, loader, network, optimizer):
        for number, batch in enumerate(batches, 1):
            (number * loss_of(**batch)).backward()
            if number % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
elif sys.argv[1] == "lightning":
    import pytorch_lightning as pl

    from slurm_miso.job.lightning import fit

    class Module(pl.LightningModule):
        def training_step(self, batch, number):
            return loss_of(**batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.1)

    module = Module()
    module.network = network
    fit(pl.Trainer(max_epochs=3, accelerator="cpu", logger=False, enable_checkpointing=False), module, loader)
else:
    import transformers

    from slurm_miso.job.transformers import train

    class Model(torch.nn.Module):
        def forward(self, x, labels):
            return {"loss": loss_of(x, labels)}

    model = Model()
    model.network = network
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, learning_rate=0.1, save_strategy="no", use_cpu=True, report_to="none"
    )
    train(transformers.Trainer(model, settings, train_dataset=rows))

print("\nRESULT", *(value for parameter in network.parameters() for value in parameter.flatten().tolist()))
