"""Turns MIG mode on. This happens only through `slurm-miso node enable-mig`; the hooks never change the mode."""

from dataclasses import dataclass

from slurm_miso.config import Config
from slurm_miso.node.records import RecordFile
from slurm_miso.nvidia import driver


@dataclass(frozen=True)
class Outcome:
    is_on: bool
    text: str


def enable_mig(config: Config, node: str, indexes: list[int]) -> list[Outcome]:
    """If one GPU fails, the others are still tried."""
    with RecordFile(config.node_dir_of(node)).editing():  # the lock keeps hooks from using the driver meanwhile
        return [_enable(index) for index in indexes]


def _enable(index: int) -> Outcome:
    try:
        with driver.session():
            changed = driver.turn_mig_on(index)
        with driver.session():  # the switch may have reset the GPU
            driver.MigGpu(index)
    except driver.DriverError as error:
        return Outcome(False, str(error))
    return Outcome(True, f"GPU {index} {'now has' if changed else 'already has'} MIG on.")
