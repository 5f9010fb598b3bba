"""An unmodified Lightning program, with shuffling, dropout, accumulated gradients and validation."""

import time

import lightning
import torch
from example import arguments, dataset, network, show_weights

options = arguments()


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        time.sleep(options.step_s)
        return torch.nn.functional.mse_loss(self.network(batch["x"]), batch["labels"])

    def validation_step(self, batch):
        self.log("error", torch.nn.functional.mse_loss(self.network(batch["x"]), batch["labels"]), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


lightning.seed_everything(0)
model = Regression()
training = torch.utils.data.DataLoader(dataset(), 8, shuffle=True, num_workers=options.workers)
validation = torch.utils.data.DataLoader(dataset(), 64)
trainer = lightning.Trainer(
    max_epochs=options.epochs, accumulate_grad_batches=2, accelerator="cpu", enable_progress_bar=False
)
trainer.fit(model, training, validation)
show_weights(model)
