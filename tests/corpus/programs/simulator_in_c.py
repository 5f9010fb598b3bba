"""Policy gradients on a simulator whose state is a C structure, with a replay memory in an uninitialised array."""

import ctypes

import numpy
import torch
from common import weights

from slurm_miso.job.torch import steps


class Body(ctypes.Structure):
    _fields_ = (("place", ctypes.c_double), ("speed", ctypes.c_double))


class Pendulum:
    def __init__(self):
        self.body, self.wind = Body(1, 0), numpy.random.default_rng()

    def step(self, push):
        self.body.speed += 0.1 * (push - self.body.place + self.wind.normal())
        self.body.place += 0.1 * self.body.speed
        return -abs(self.body.place)

    def observe(self):
        return torch.tensor([self.body.place, self.body.speed])


world, policy = Pendulum(), torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(policy.parameters(), 0.05)
rewards, returns = numpy.empty(30), torch.empty(1)

for step in steps(30, policy, optimizer):
    choice = torch.distributions.Normal(policy(world.observe()), 0.5)
    push = choice.sample()
    rewards[step] = world.step(push.item())
    optimizer.zero_grad()
    (-choice.log_prob(push) * float(rewards[step] - rewards[: step + 1].mean())).backward()
    optimizer.step()

returns[0] = rewards.sum()
print("RESULT", weights(policy), world.body.place, returns.item())
