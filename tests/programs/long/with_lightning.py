"""Unchanged Lightning, which keeps its best model and deletes the others."""

import lightning
import pace
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from network import Noisy, layers, weights


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def training_step(self, batch):
        pace.step(self.global_step)
        loss = torch.nn.functional.mse_loss(self.layers(batch["x"]), batch["labels"])
        self.log("loss", loss, on_epoch=True, batch_size=4)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


model, best = Model(), ModelCheckpoint("best", monitor="loss_epoch", save_last=True)
logger = CSVLogger("logs", flush_logs_every_n_steps=3)
options = {"enable_progress_bar": False, "log_every_n_steps": 1}
trainer = lightning.Trainer(max_epochs=pace.STEPS // 20, logger=logger, callbacks=[best], **options)
trainer.fit(model, torch.utils.data.DataLoader(Noisy(), 4, shuffle=True))
print("RESULT", weights(model), best.best_model_score)
