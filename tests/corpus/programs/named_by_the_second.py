"""One file in the style of reinforcement learning: the run's name holds `int(time.time())`, beside a stopwatch."""

import time

import torch
from common import network, table, weights
from torch.utils.tensorboard import SummaryWriter

from slurm_miso.job.torch import steps

run_name = f"pendulum__1__{int(time.time())}"
writer = SummaryWriter(f"runs/{run_name}")
torch.manual_seed(1)
features, labels = table()
agent = network()
optimizer = torch.optim.Adam(agent.parameters(), 0.01)
began = time.time()

for step in steps(30, agent, optimizer):
    rows = torch.randint(len(features), (8,))
    loss = torch.nn.functional.mse_loss(agent(features[rows]), labels[rows])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    writer.add_scalar("loss", loss.item(), step)
    writer.add_scalar("steps_per_second", step / (time.time() - began), step)

torch.save(agent.state_dict(), f"runs/{run_name}/agent.pt")
writer.close()
print("RESULT", weights(agent))
