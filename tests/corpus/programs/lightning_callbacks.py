"""Unmodified Lightning with no seed: the best model, early stopping, two loggers, means and an EMA callback."""

import lightning
import torch
from common import Noisy, loss_of, network, weights
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from torch.utils.data import DataLoader, random_split


class Model(lightning.LightningModule):
    def __init__(self, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.network, self.losses = network(), []

    def training_step(self, batch):
        loss = loss_of(self.network, batch)
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=8)
        self.losses.append(loss.detach())
        return loss

    def on_train_epoch_end(self):
        self.log("median", torch.stack(self.losses).median())
        self.losses.clear()

    def validation_step(self, batch):
        self.log("error", loss_of(self.network, batch) + (self.current_epoch > 3), batch_size=8)

    def test_step(self, batch):
        self.log("test", loss_of(self.network, batch), batch_size=8)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "error"}}


class Average(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.shadow, self.epochs = {name: it.detach().clone() for name, it in module.named_parameters()}, []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)

    def on_train_batch_end(self, trainer, module, *_):
        for name, parameter in module.named_parameters():
            self.shadow[name].lerp_(parameter.detach(), 0.1)


training, validation = (DataLoader(part, 8, shuffle=len(part) > 16) for part in random_split(Noisy(64), [48, 16]))
loggers = [CSVLogger("logs", flush_logs_every_n_steps=2), TensorBoardLogger("boards")]
best, average = ModelCheckpoint(f"{loggers[0].log_dir}/best", monitor="error", save_top_k=2, save_last=True), Average()
callbacks = [best, average, EarlyStopping("error", patience=3), LearningRateMonitor()]
trainer = lightning.Trainer(
    max_epochs=12, logger=loggers, callbacks=callbacks, log_every_n_steps=1, accumulate_grad_batches=4
)
model = Model()
trainer.fit(model, training, validation, ckpt_path="last")
last = weights(model)
tested = trainer.test(model, validation, ckpt_path="best", verbose=False)
print("RESULT", last, weights(model), weights(average.shadow), average.epochs, best.best_model_score, tested)
