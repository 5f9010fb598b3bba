"""An unmodified program for the Hugging Face Trainer, with shuffling, dropout and checkpoints of its own."""

import time

import torch
import transformers
from example import arguments, dataset, network, show_weights

options = arguments()


class Regression(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        time.sleep(options.step_s)
        return {"loss": torch.nn.functional.mse_loss(self.network(x), labels)}


transformers.set_seed(0)
model = Regression()
settings = transformers.TrainingArguments(
    "trainer-output",
    num_train_epochs=options.epochs,
    learning_rate=0.01,
    save_steps=150,
    save_total_limit=1,
    dataloader_num_workers=options.workers,
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
transformers.Trainer(model, settings, train_dataset=dataset()).train()
show_weights(model)
