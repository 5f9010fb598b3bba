"""Nothing but the model is named: a backbone that thaws, a second optimizer, a schedule, SWA and TensorBoard."""

import torch
from common import Noisy, loss_of, network, weights
from torch.utils.tensorboard import SummaryWriter

from slurm_miso.job.torch import epochs

torch.manual_seed(0)
model = network()
model[0].requires_grad_(False)
optimizer = torch.optim.Adam(model[4].parameters(), 0.01)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=13)
averaged = torch.optim.swa_utils.AveragedModel(model)
board, step = SummaryWriter(), 0
loader = torch.utils.data.DataLoader(Noisy(), 8, shuffle=True, generator=torch.Generator().manual_seed(2))

for epoch, loader in epochs(5, loader, model):
    if epoch == 2:
        model.requires_grad_(True)
        model[3].p = 0.05
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 18)
    for batch in loader:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        schedule.step()
        averaged.update_parameters(model)
        board.add_scalar("loss", loss, step)
        step += 1

board.close()
print("RESULT", weights(model), weights(averaged))
