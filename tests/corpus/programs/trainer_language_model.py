"""An unmodified Trainer on a small GPT-2 with tied weights: it evaluates after each epoch and saves at the end."""

import torch
import transformers
from common import weights

transformers.set_seed(0)
shape = transformers.GPT2Config(
    vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(shape)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
settings = transformers.TrainingArguments(
    "out",
    num_train_epochs=5,
    learning_rate=0.01,
    warmup_steps=4,
    eval_strategy="epoch",
    save_strategy="no",
    logging_steps=4,
    dataloader_num_workers=1,
    dataloader_persistent_workers=True,
    report_to="none",
)
trainer = transformers.Trainer(model, settings, train_dataset=rows[:48], eval_dataset=rows[48:])
output = trainer.train()
trainer.save_model("final")
losses = [(row["step"], row.get("loss"), row.get("eval_loss")) for row in trainer.state.log_history]
print("RESULT", weights(model), output.training_loss, losses)
