"""A Hydra application with its defaults: it finds its own configuration, and logs to a folder named by the clock."""

import logging
from pathlib import Path

import hydra
import torch
from common import Noisy, loss_of, network, weights
from hydra.core.hydra_config import HydraConfig

from slurm_miso.job.torch import epochs

log = logging.getLogger(__name__)


@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(config):
    out = Path(HydraConfig.get().runtime.output_dir)
    log.info("the rate is %s", config.rate)
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), config.rate)
    for epoch, loader in epochs(config.epochs, torch.utils.data.DataLoader(Noisy(), 8, True), model, optimizer):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            optimizer.step()
        log.info("epoch %d ends with the loss %f", epoch, loss.item())
        torch.save(model.state_dict(), out / f"{epoch}.pt")
    print("RESULT", weights(model))


main()
