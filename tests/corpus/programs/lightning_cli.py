"""An unmodified LightningCLI program with its defaults, and a data module."""

import lightning
import torch
from common import Noisy, loss_of, network, weights
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import DataLoader, random_split


class Data(lightning.LightningDataModule):
    def setup(self, stage):
        self.training, self.validation = random_split(Noisy(64), [48, 16])

    def train_dataloader(self):
        return DataLoader(self.training, 8, shuffle=True, num_workers=1)

    def val_dataloader(self):
        return DataLoader(self.validation, 8)


class Model(lightning.LightningModule):
    def __init__(self, rate: float = 0.02):
        super().__init__()
        self.network, self.rate = network(), rate

    def training_step(self, batch):
        loss = loss_of(self.network, batch)
        self.log("loss", loss, on_epoch=True, batch_size=8)
        return loss

    def validation_step(self, batch):
        self.log("error", loss_of(self.network, batch), batch_size=8)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.rate)


cli = LightningCLI(Model, Data, args=["fit", "--trainer.max_epochs=5", "--trainer.val_check_interval=0.5"])
print("RESULT", weights(cli.model), cli.trainer.callback_metrics)
