"""Inside functions: a rate annealed by hand, accumulation by `enumerate`, a hand-written EMA, a meter and a log."""

import logging

import torch
from common import Noisy, loss_of, network, weights
from tqdm import tqdm

from slurm_miso.job.torch import epochs


class Meter:
    def __init__(self):
        self.total = self.count = 0

    def over(self, items):
        for item in items:
            yield item
            self.count += 1


def train_one_epoch(epoch, loader, model, optimizer, average):
    meter = Meter()
    bar = tqdm(meter.over(loader), mininterval=100)
    for number, batch in enumerate(bar, 1):
        optimizer.param_groups[0]["lr"] *= 0.99
        loss = loss_of(model, batch) * (epoch + number / len(loader))
        loss.backward()
        meter.total += loss.item()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
            for name, parameter in model.named_parameters():
                average[name].data.mul_(0.9).add_(parameter.data, alpha=0.1)
    return meter.total / meter.count


def main():
    torch.manual_seed(0)
    logging.basicConfig(filename="train.log", level=logging.INFO, format="%(message)s")
    logging.info("starting")
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    loader = torch.utils.data.DataLoader(Noisy(), 8, shuffle=True, num_workers=1)
    lowest = None
    for epoch, loader in epochs(5, loader, model, optimizer):
        logging.info("epoch %d", epoch)
        mean = train_one_epoch(epoch, loader, model, optimizer, average)
        lowest = mean if lowest is None else min(mean, lowest)
        logging.info("mean %r", mean)
    print("RESULT", weights(model), weights(average), lowest)


main()
