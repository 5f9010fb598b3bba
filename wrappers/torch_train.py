"""Plain PyTorch, with shuffling, dropout, a schedule and DataLoader workers. It also runs under torchrun."""

import os
import time

import torch
from example import arguments, dataset, network, show_weights

from slurm_miso.job.torch import epochs

options = arguments()
torch.manual_seed(0)
model, data, sampler = network(), dataset(), None
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
    model, sampler = torch.nn.parallel.DistributedDataParallel(model), torch.utils.data.DistributedSampler(data)
loader = torch.utils.data.DataLoader(data, 8, shuffle=not sampler, sampler=sampler, num_workers=options.workers)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

for epoch, loader in epochs(options.epochs, loader, model, optimizer, schedule):  # noqa: B020 - was range(...)
    if sampler:
        sampler.set_epoch(epoch)
    for batch in loader:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(batch["x"]), batch["labels"]).backward()
        optimizer.step()
        time.sleep(options.step_s)
    schedule.step()

show_weights(model)
