"""An unmodified Trainer: the best checkpoint, rotation, early stopping, accumulation, TensorBoard and a callback."""

import torch
import transformers
from common import Noisy, network, weights
from transformers.trainer_utils import get_last_checkpoint


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, x, labels):
        penalty = 0 if self.training else abs(trainer.state.global_step - 8)
        return {"loss": torch.nn.functional.mse_loss(self.network(x), labels) + penalty}


class Counting(transformers.TrainerCallback):
    epochs_begun = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs_begun += 1


model, counting = Model(), Counting()
settings = transformers.TrainingArguments(
    "out",
    num_train_epochs=12,
    learning_rate=0.02,
    gradient_accumulation_steps=2,
    eval_strategy="steps",
    eval_steps=4,
    eval_on_start=True,
    save_steps=8,
    logging_steps=3,
    save_total_limit=2,
    load_best_model_at_end=True,
    report_to="tensorboard",
)
callbacks = [counting, transformers.EarlyStoppingCallback(6)]
trainer = transformers.Trainer(model, settings, train_dataset=Noisy(72), eval_dataset=Noisy(16), callbacks=callbacks)
output = trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
losses = [(row["step"], row.get("loss"), row.get("eval_loss")) for row in trainer.state.log_history]
print(
    "RESULT", weights(model), trainer.state.best_model_checkpoint, output.training_loss, counting.epochs_begun, losses
)
