"""On a GPU if there is one: autocast, a gradient scaler that the loop does not name, clipping and a one-cycle rate."""

import torch
from common import Noisy, loss_of, network, weights
from torch.utils.data import DataLoader

from slurm_miso.job.torch import epochs

device = "cuda" if torch.cuda.is_available() else "cpu"
model = network().to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.05)
loader = DataLoader(Noisy(), 8, shuffle=True, pin_memory=device == "cuda")
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=5 * len(loader))
scaler = torch.amp.GradScaler(device, init_scale=64, growth_interval=4)
total = torch.zeros((), device=device)

for _, loader in epochs(5, loader, model, optimizer):
    for batch in loader:
        batch = {name: values.to(device, non_blocking=True) for name, values in batch.items()}
        with torch.autocast(device):
            loss = loss_of(model, batch)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        total += loss.detach()

print("RESULT", weights(model), scaler.get_scale(), total.item())
