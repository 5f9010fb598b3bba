"""train.py DEVICE DROPOUT: a loop whose memory is mostly weights, with the values that only a GPU program has."""

import sys

import torch

from slurm_miso.job.torch import epochs

device, dropout = sys.argv[1], float(sys.argv[2])
width = 2048 if device == "cuda" else 32
reset_peak = torch.cuda.reset_peak_memory_stats


def print_peak():
    print("PEAK", torch.cuda.max_memory_allocated() if device == "cuda" else 0, flush=True)


def print_and_reset_peak():
    """The adapter resets the peak after a resume, which would hide what the resume took."""
    print_peak()
    reset_peak()


torch.cuda.reset_peak_memory_stats = print_and_reset_peak
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16))).to(device)
recurrent = torch.nn.LSTM(2, 2, 2, dropout=dropout).to(device)
optimizer, order = torch.optim.AdamW(model.parameters()), torch.arange(5000, device=device)
for _, loader in epochs(2, range(3), model, optimizer):
    for _ in loader:
        start = torch.cuda.Event(enable_timing=True) if device == "cuda" else torch.Event()
        optimizer.zero_grad()
        model(torch.randn(2, width, device=device)).square().mean().backward()
        optimizer.step()
        order.data.copy_(order.roll(1))  # which changes neither its version nor its sum
        print_peak()
devices = {name: it.device.type for name, it in optimizer.state[model[0].weight].items()}
print("RESULT", sum(it.double().sum().item() for it in model.parameters()), order[0].item(), devices)
