"""Unmodified pytorch_lightning: two optimizers stepped by hand, and two loaders that each epoch makes anew."""

import pytorch_lightning as pl
import torch
from common import Noisy, network, weights
from torch.utils.data import DataLoader


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.generator, self.critic, self.automatic_optimization = torch.nn.Linear(4, 4), network(), False

    def train_dataloader(self):
        return [DataLoader(Noisy(48 + 8 * self.current_epoch), 8, shuffle=True), DataLoader(Noisy(16), 8, shuffle=True)]

    def training_step(self, batches):
        real, seed = (batch["x"] for batch in batches)
        for sign, optimizer in zip((1, -1), self.optimizers()):
            gap = self.critic(real).mean() - self.critic(self.generator(seed + torch.randn(8, 4))).mean()
            optimizer.zero_grad()
            self.manual_backward(sign * gap)
            optimizer.step()
        self.log("gap", gap, on_step=False, on_epoch=True, batch_size=8)

    def configure_optimizers(self):
        return [torch.optim.RMSprop(part.parameters(), 0.01) for part in (self.generator, self.critic)]


pl.seed_everything(0)
model = Gan()
pl.Trainer(max_epochs=4, reload_dataloaders_every_n_epochs=1, logger=pl.loggers.CSVLogger("logs")).fit(model)
print("RESULT", weights(model))
