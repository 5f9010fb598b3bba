"""An unchanged Trainer, which keeps only its latest checkpoint."""

import pace
import torch
import transformers
from network import Noisy, layers, weights


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x, labels):
        pace.step(trainer.state.global_step)
        return {"loss": torch.nn.functional.mse_loss(self.layers(x), labels)}


model = Model()
options = {"save_steps": 45, "save_total_limit": 1, "logging_steps": 7, "disable_tqdm": True, "report_to": "none"}
settings = transformers.TrainingArguments("out", max_steps=pace.STEPS, per_device_train_batch_size=4, **options)
trainer = transformers.Trainer(model, settings, train_dataset=Noisy())
loss = trainer.train().training_loss
print("RESULT", weights(model), loss)
